// The emulated kernels without the ABI, for the stand-in Metal module that the Swift host is tested against.

#include "abi.h"
#include "runtime.h"

#define GPU_EXPORT extern "C" MF_EXPORT

using emulator::Kernel;

static const emulator::Library& library_of(uint32_t tensor) {
  return tensor ? emulator::TENSOR_LIBRARY : emulator::SIMDGROUP_LIBRARY;
}

GPU_EXPORT const char* gpu_source(uint32_t tensor) { return library_of(tensor).source; }

// Null past the last kernel.
GPU_EXPORT const Kernel* gpu_kernel(uint32_t tensor, uint32_t index) {
  const Kernel* kernel = library_of(tensor).kernels + index;
  return kernel->name ? kernel : nullptr;
}

GPU_EXPORT const char* gpu_kernel_name(const Kernel* kernel) { return kernel->name; }

GPU_EXPORT uint32_t gpu_slot_count(const Kernel* kernel) { return kernel->slot_count; }

GPU_EXPORT uint32_t gpu_scalar_bytes(const Kernel* kernel) { return kernel->scalar_bytes; }

GPU_EXPORT uint32_t gpu_shared_bytes(const Kernel* kernel) {
  uint32_t bytes = 0;
  for (auto* array = kernel->arrays; array->data; array++) bytes += array->bytes;
  return bytes;
}

// Null, or why the launch is illegal.
GPU_EXPORT const char* gpu_dispatch(const Kernel* kernel, void* const* slots, const uint32_t* grid,
                                    uint32_t threads) {
  return emulator::dispatch(*kernel, slots, grid, threads, {});
}
