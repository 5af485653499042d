// abi.h on an NVIDIA GPU: one stream, and a CUDA graph for each program.

#include <cuda_runtime.h>

#include <cstring>
#include <iterator>
#include <memory>
#include <string>

#include "abi.h"
#include "cuda_device.cuh"
#include "cuda_errors.cuh"
#include "cuda_program.cuh"

bool registerKernel(const char* name, const void* function) {
  return host::kernels().emplace(name, function).second;
}

bool countClustersOf(const void* function, unsigned blocks, unsigned threads) {
  host::clustered = {function, blocks, threads};
  return true;
}

int32_t mf_abi_version(void) { return MF_ABI_VERSION; }

const char* mf_last_error(void) { return host::lastError.c_str(); }

const char* mf_kernel_name(const char*, uint32_t index) {
  return index < host::kernels().size() ? std::next(host::kernels().begin(), index)->first.c_str() : nullptr;
}

int32_t mf_open(uint32_t, const char* options, mf_handle* handle) {
  return host::guarded([&] {
    auto device = std::make_unique<host::Device>();
    host::open(*device, options);
    *handle = reinterpret_cast<mf_handle>(device.release());
  });
}

void mf_close(mf_handle device) { delete &host::deviceOf(device); }

const char* mf_facts(mf_handle handle) {
  host::Device& device = host::deviceOf(handle);
  size_t free = 0, total = 0;
  cudaStreamSynchronize(device.stream);
  cudaMemGetInfo(&free, &total);
  device.facts = std::string("{\"name\":\"") + device.properties.name + "\",\"kernels\":\"" +
                 (device.hopper ? "sm_90a" : "sm_80") +
                 "\",\"units\":" + std::to_string(device.properties.multiProcessorCount) +
                 ",\"sharedBytes\":" + std::to_string(device.properties.sharedMemPerBlockOptin) +
                 ",\"clusters\":" + std::to_string(device.clusters) +
                 ",\"driver\":" + std::to_string(device.driver) +
                 ",\"peakBytesPerSecond\":" + std::to_string(device.peakBytesPerSecond) +
                 ",\"readsFiles\":true,\"buildsGraphs\":true,\"usedBytes\":" + std::to_string(total - free) +
                 ",\"totalBytes\":" + std::to_string(total) + "}";
  return device.facts.c_str();
}

int32_t mf_buffer_create(mf_handle handle, uint64_t bytes, mf_handle* buffer) {
  return host::guarded([&] {
    host::Device& device = host::deviceOf(handle);
    const size_t size = bytes ? bytes : 1;
    void* address;
    host::check(device.pooled ? cudaMallocAsync(&address, size, device.stream) : cudaMalloc(&address, size),
                "allocating " + std::to_string(bytes) + " bytes");
    *buffer = reinterpret_cast<mf_handle>(address);
    const cudaError_t cleared = cudaMemsetAsync(address, 0, bytes, device.tail());
    if (cleared != cudaSuccess) mf_buffer_destroy(handle, *buffer);
    host::check(cleared, "clearing a buffer");
  });
}

void mf_buffer_destroy(mf_handle handle, mf_handle buffer) {
  const host::Device& device = host::deviceOf(handle);
  if (device.pooled) {
    cudaFreeAsync(host::addressOf(buffer, 0), device.stream);
  } else {
    cudaStreamSynchronize(device.stream);
    cudaFree(host::addressOf(buffer, 0));
  }
}

// The driver may still be reading ordinary memory when a copy from it returns.
int32_t mf_write(mf_handle handle, mf_handle buffer, uint64_t offset, const void* data, uint64_t bytes) {
  return host::guarded([&] {
    const char* doing = "copying to the GPU";
    host::Device& device = host::deviceOf(handle);
    char* pinned = device.borrow(bytes, doing);
    if (pinned && bytes) memcpy(pinned, data, bytes);
    host::check(cudaMemcpyAsync(host::addressOf(buffer, offset), pinned ? pinned : data, bytes,
                                cudaMemcpyHostToDevice, device.tail()),
                doing);
    if (!pinned) device.wait(doing);
  });
}

int32_t mf_write_file(mf_handle handle, mf_handle buffer, uint64_t offset, int32_t descriptor,
                      uint64_t position, uint64_t bytes, int32_t* error) {
  return host::guarded([&] {
    host::Device& device = host::deviceOf(handle);
    if (!device.uploader) {
      auto uploader = std::make_unique<host::FileUploader>();
      uploader->open();
      device.uploader = std::move(uploader);
    }
    *error =
        device.uploader->upload(device.tail(), host::addressOf(buffer, offset), descriptor, position, bytes);
  });
}

int32_t mf_read(mf_handle handle, mf_handle buffer, uint64_t offset, void* data, uint64_t bytes) {
  return host::guarded([&] {
    const char* doing = "copying from the GPU";
    host::Device& device = host::deviceOf(handle);
    char* pinned = device.borrow(bytes, doing);
    const bool overtakes = device.lastBinds && !device.lastBinds->count(buffer);
    const cudaStream_t stream = overtakes ? device.side : device.tail();
    if (overtakes) host::check(cudaStreamWaitEvent(stream, device.beforeLast), doing);
    host::check(cudaMemcpyAsync(pinned ? pinned : data, host::addressOf(buffer, offset), bytes,
                                cudaMemcpyDeviceToHost, stream),
                doing);
    host::check(cudaStreamSynchronize(stream), doing);
    device.pinnedInUse = 0;
    if (pinned && bytes) memcpy(data, pinned, bytes);
  });
}

int32_t mf_copy(mf_handle device, mf_handle from, uint64_t from_offset, mf_handle to, uint64_t to_offset,
                uint64_t bytes) {
  return host::guarded([&] {
    host::check(cudaMemcpyAsync(host::addressOf(to, to_offset), host::addressOf(from, from_offset), bytes,
                                cudaMemcpyDeviceToDevice, host::deviceOf(device).tail()),
                "copying on the GPU");
  });
}

int32_t mf_program_create(mf_handle device, const mf_launch* launches, uint32_t count, mf_handle* handle) {
  return host::guarded([&] {
    auto program = host::prepare(host::deviceOf(device), launches, count);
    // A graph gains nothing for a lone launch, and loading the weights makes hundreds of those.
    if (count > 1) host::record(host::deviceOf(device), *program);
    *handle = reinterpret_cast<mf_handle>(program.release());
  });
}

int32_t mf_program_create_once(mf_handle device, const mf_launch* launches, uint32_t count,
                               mf_handle* handle) {
  return host::guarded([&] {
    *handle = reinterpret_cast<mf_handle>(host::prepare(host::deviceOf(device), launches, count).release());
  });
}

void mf_program_destroy(mf_handle device, mf_handle program) {
  host::deviceOf(device).lastBinds = nullptr;
  delete &host::programOf(program);
}

int32_t mf_submit(mf_handle deviceHandle, mf_handle handle) {
  return host::guarded([&] {
    host::Device& device = host::deviceOf(deviceHandle);
    host::Program& program = host::programOf(handle);
    host::check(cudaEventRecord(device.beforeLast, device.tail()), "starting a program");
    if (program.graph) {
      host::check(cudaGraphLaunch(program.graph, device.stream), "starting a program");
    } else {
      for (host::Launch& launch : program.launches)
        host::check(launch.enqueue(device.hopper && &launch != program.launches.data()),
                    "launching " + launch.name);
    }
    device.lastBinds = &program.binds;
  });
}

int32_t mf_wait(mf_handle device) {
  return host::guarded([&] { host::deviceOf(device).wait("running a program"); });
}

int32_t mf_profile(mf_handle device, mf_handle program, float* milliseconds) {
  return host::guarded(
      [&] { host::profile(host::deviceOf(device), host::programOf(program), milliseconds); });
}
