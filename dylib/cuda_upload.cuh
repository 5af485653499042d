// Copies weights from a file to the GPU.

#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <thread>

#include "cuda_errors.cuh"
#include "readers.h"

namespace host {

// A double buffer: threads read into one pinned half while the other is being copied.
struct FileUploader {
  static constexpr size_t HALF_BYTES = 8 << 20;
  static constexpr unsigned MAX_READERS = 8;

  Readers readers{std::min(std::thread::hardware_concurrency(), MAX_READERS)};
  char* pinned = nullptr;
  // Each event marks the end of its half's last copy.
  cudaEvent_t copied[2] = {};
  int next = 0;

  void open() {
    check(cudaMallocHost(&pinned, 2 * HALF_BYTES), "pinning host memory");
    for (cudaEvent_t& event : copied)
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  }

  ~FileUploader() {
    for (cudaEvent_t event : copied)
      if (event) cudaEventDestroy(event);
    if (pinned) cudaFreeHost(pinned);
  }

  // Returns what read_fully does.
  int upload(cudaStream_t stream, char* to, int descriptor, uint64_t position, uint64_t bytes) {
    const char* doing = "copying a file to the GPU";
    for (uint64_t done = 0; done < bytes; done += HALF_BYTES, next ^= 1) {
      const size_t count = bytes - done < HALF_BYTES ? bytes - done : HALF_BYTES;
      char* half = pinned + next * HALF_BYTES;
      check(cudaEventSynchronize(copied[next]), doing);
      if (const int error = readers.read(descriptor, half, count, position + done)) return error;
      check(cudaMemcpyAsync(to + done, half, count, cudaMemcpyHostToDevice, stream), doing);
      check(cudaEventRecord(copied[next], stream), doing);
    }
    return 0;
  }
};

}  // namespace host
