// Opens a GPU, and holds its streams, its pinned memory and the table of kernels.

#pragma once

#include <cuda_runtime.h>

#include <map>
#include <memory>
#include <string>
#include <unordered_set>

#include "abi.h"
#include "cuda_errors.cuh"
#include "cuda_upload.cuh"

namespace host {

constexpr size_t PINNED_BYTES = 256 * 1024;

std::map<std::string, const void*>& kernels() {
  static std::map<std::string, const void*> table;
  return table;
}

// The kernel whose clusters a device counts, if the library has one, and the shape of a cluster.
struct Clustered {
  const void* function;
  unsigned blocks, threads;
} clustered;

struct Device {
  cudaDeviceProp properties{};
  // Whether the sm_90a kernels run, and so whether a launch may start before the one before it ends.
  bool hopper = false;
  // Whether buffers come from the stream's pool, which packs them tightly where cudaMalloc rounds each up to
  // 2 MiB. Some virtual GPUs have no pools.
  bool pooled = false;
  uint64_t peakBytesPerSecond = 0;
  int driver = 0;
  int clusters = 0;
  cudaStream_t stream = nullptr;
  // Short copies pass through here. Those that may still be under way use its first `pinnedInUse` bytes.
  char* pinned = nullptr;
  size_t pinnedInUse = 0;
  std::string facts;
  // Made for the first file.
  std::unique_ptr<FileUploader> uploader;
  // If the last thing in the stream is a program: the buffers that it binds, and the moment before it. A read
  // of any other buffer overtakes it, on the `side` stream.
  const std::unordered_set<mf_handle>* lastBinds = nullptr;
  cudaEvent_t beforeLast = nullptr;
  cudaStream_t side = nullptr;

  ~Device() {
    if (stream) cudaStreamSynchronize(stream), cudaStreamDestroy(stream);
    if (side) cudaStreamDestroy(side);
    if (beforeLast) cudaEventDestroy(beforeLast);
    if (pinned) cudaFreeHost(pinned);
  }

  // The stream, to put something at its end.
  cudaStream_t tail() {
    lastBinds = nullptr;
    return stream;
  }

  void wait(const char* doing) {
    check(cudaStreamSynchronize(tail()), doing);
    pinnedInUse = 0;
  }

  // Pinned memory for one copy, or null if the copy is too long.
  char* borrow(size_t bytes, const char* doing) {
    if (bytes > PINNED_BYTES) return nullptr;
    if (pinnedInUse + bytes > PINNED_BYTES) wait(doing);
    char* place = pinned + pinnedInUse;
    pinnedInUse += (bytes + 255) / 256 * 256;
    return place;
  }
};

Device& deviceOf(mf_handle handle) { return *reinterpret_cast<Device*>(handle); }

// A buffer's handle is its address on the device.
char* addressOf(mf_handle buffer, uint64_t offset) { return reinterpret_cast<char*>(buffer + offset); }

// A cluster's SMs lie in one GPC, and GPCs differ in size, so fewer may run at once than the SMs would hold.
int clustersAtOnce() {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(clustered.blocks), config.blockDim = dim3(clustered.threads);
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, clustered.function, &config),
        "reading the GPU's properties");
  return clusters;
}

void open(Device& device, const std::string& options) {
  if (!options.empty() && options != "unpooled")
    throw Failure("The CUDA library has no option " + options + ".");
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaSuccess || count == 0) {
    throw Failure(std::string("No NVIDIA GPU is usable (") + cudaGetErrorString(error) +
                  "). Install a driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
                  " or later, or use --backend cpu.");
  }
  check(cudaGetDeviceProperties(&device.properties, 0), "reading the GPU's properties");
  if (device.properties.major < 8) {
    throw Failure(std::string(device.properties.name) +
                  " is older than compute capability 8.0. Use --backend cpu.");
  }
  check(cudaDriverGetVersion(&device.driver), "reading the driver's version");
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0), "reading the GPU's properties");
  // Memory transfers on both edges of its clock.
  device.peakBytesPerSecond = 2 * 1000ull * kilohertz * device.properties.memoryBusWidth / 8;
  device.pooled = device.properties.memoryPoolsSupported && options != "unpooled";
  check(cudaStreamCreateWithFlags(&device.stream, cudaStreamNonBlocking), "opening the GPU");
  check(cudaStreamCreateWithFlags(&device.side, cudaStreamNonBlocking), "opening the GPU");
  check(cudaEventCreateWithFlags(&device.beforeLast, cudaEventDisableTiming), "opening the GPU");
  check(cudaMallocHost(&device.pinned, PINNED_BYTES), "pinning host memory");
  for (const auto& [name, function] : kernels()) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, function), "loading " + name);
    device.hopper = attributes.ptxVersion >= 90;
    const int dynamicBytes = device.properties.sharedMemPerBlockOptin - attributes.sharedSizeBytes;
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamicBytes),
          "sizing " + name);
    // Kernels can share an SM only if they divide its memory in the same way.
    check(cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
          "sizing " + name);
  }
  if (device.hopper && clustered.function) device.clusters = clustersAtOnce();
}

}  // namespace host
