// Turns CUDA's errors into exceptions, and exceptions into the ABI's status codes.

#pragma once

#include <cuda_runtime.h>

#include <new>
#include <stdexcept>
#include <string>

#include "abi.h"

namespace host {

thread_local std::string lastError;

struct Failure : std::runtime_error {
  int32_t status;
  Failure(const std::string& message, int32_t status = MF_FAILED) : runtime_error(message), status(status) {}
};

void check(cudaError_t error, const std::string& doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw Failure("CUDA failed while " + doing + ": " + cudaGetErrorString(error) + ".",
                error == cudaErrorMemoryAllocation ? MF_OUT_OF_MEMORY : MF_FAILED);
}

// Keeps exceptions on this side of the ABI.
template <typename Body>
int32_t guarded(Body body) {
  try {
    body();
    return MF_OK;
  } catch (const Failure& failure) {
    lastError = failure.what();
    return failure.status;
  } catch (const std::bad_alloc&) {
    lastError = "The host is out of memory.";
    return MF_OUT_OF_MEMORY;
  }
}

}  // namespace host
