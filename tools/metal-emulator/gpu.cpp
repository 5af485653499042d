// The emulated kernels without the ABI, for the stand-in Metal module that the Swift host is tested against.

#include "abi.h"
#include "runtime.h"

#define GPU_EXPORT extern "C" MF_EXPORT

GPU_EXPORT const char* gpu_source() { return emulator::SOURCE; }

// Null past the last kernel.
GPU_EXPORT const char* gpu_kernel_name(uint32_t kernel) { return emulator::KERNELS[kernel].name; }

GPU_EXPORT uint32_t gpu_slot_count(uint32_t kernel) { return emulator::KERNELS[kernel].slot_count; }

GPU_EXPORT uint32_t gpu_scalar_bytes(uint32_t kernel) { return emulator::KERNELS[kernel].scalar_bytes; }

GPU_EXPORT uint32_t gpu_shared_bytes(uint32_t kernel) {
  uint32_t bytes = 0;
  for (auto* array = emulator::KERNELS[kernel].arrays; array->data; array++) bytes += array->bytes;
  return bytes;
}

// Null, or why the launch is illegal.
GPU_EXPORT const char* gpu_dispatch(uint32_t kernel, void* const* slots, const uint32_t* grid,
                                    uint32_t threads) {
  return emulator::dispatch(emulator::KERNELS[kernel], slots, grid, threads, {});
}
