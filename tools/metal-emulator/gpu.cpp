// The emulated kernels without the ABI, for the stand-in Metal module that the Swift host is tested against.

#include "abi.h"
#include "runtime.h"

#define GPU_EXPORT extern "C" MF_EXPORT

using emulator::Kernel;

// Null past the last library.
GPU_EXPORT const char* gpu_source(uint32_t library) {
  return emulator::LIBRARIES[library] ? emulator::LIBRARIES[library]->source : nullptr;
}

// Null past the last kernel.
GPU_EXPORT const Kernel* gpu_kernel(uint32_t library, uint32_t index) {
  const Kernel* kernel = emulator::LIBRARIES[library]->kernels + index;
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
