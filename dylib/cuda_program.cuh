// Packs each launch's arguments, records a list of launches as a CUDA graph, and times them.

#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "abi.h"
#include "cuda_device.cuh"

namespace host {

struct Launch {
  std::string name;
  const void* function;
  cudaLaunchConfig_t config;
  alignas(8) char arguments[8 * MF_MAX_BINDINGS + 4 * MF_MAX_SCALARS];

  cudaError_t enqueue(bool overlap) {
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t withAttribute = config;
    withAttribute.attrs = &attribute;
    withAttribute.numAttrs = overlap;
    void* parameters[] = {arguments};
    return cudaLaunchKernelExC(&withAttribute, function, parameters);
  }
};

struct Program {
  std::vector<Launch> launches;
  std::unordered_set<mf_handle> binds;
  cudaGraphExec_t graph = nullptr;

  ~Program() {
    if (graph) cudaGraphExecDestroy(graph);
  }
};

Program& programOf(mf_handle handle) { return *reinterpret_cast<Program*>(handle); }

Launch prepare(const Device& device, const mf_launch& from) {
  Launch launch{};
  launch.name.assign(from.kernel, strnlen(from.kernel, MF_MAX_NAME));
  const auto found = kernels().find(launch.name);
  if (found == kernels().end())
    throw Failure("The CUDA library has no kernel " + launch.name + ". Rebuild it.");
  launch.function = found->second;
  launch.config.gridDim = dim3(from.grid[0], from.grid[1], from.grid[2]);
  launch.config.blockDim = dim3(from.threads);
  launch.config.dynamicSmemBytes = from.shared_bytes;
  launch.config.stream = device.stream;
  for (uint32_t i = 0; i < from.binding_count; i++) {
    const char* address = addressOf(from.bindings[i].buffer, from.bindings[i].offset);
    memcpy(launch.arguments + 8 * i, &address, 8);
  }
  memcpy(launch.arguments + 8 * from.binding_count, from.scalars, 4 * from.scalar_count);
  return launch;
}

std::unique_ptr<Program> prepare(const Device& device, const mf_launch* launches, uint32_t count) {
  auto program = std::make_unique<Program>();
  for (uint32_t i = 0; i < count; i++) {
    program->launches.push_back(prepare(device, launches[i]));
    for (uint32_t j = 0; j < launches[i].binding_count; j++)
      program->binds.insert(launches[i].bindings[j].buffer);
  }
  return program;
}

void record(const Device& device, Program& program) {
  check(cudaStreamBeginCapture(device.stream, cudaStreamCaptureModeThreadLocal), "recording a program");
  cudaError_t error = cudaSuccess;
  size_t next = 0;
  for (; error == cudaSuccess && next < program.launches.size(); next++) {
    error = program.launches[next].enqueue(device.hopper && next > 0);
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(device.stream, &graph);
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
  if (error != cudaSuccess) check(error, "recording " + program.launches[next - 1].name);
  check(ended, "recording a program");
  check(cudaGraphInstantiate(&program.graph, graph), "building a program");
}

void profile(Device& device, Program& program, float* milliseconds) {
  std::vector<std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>> events;
  for (size_t i = 0; i <= program.launches.size(); i++) {
    cudaEvent_t event;
    check(cudaEventCreate(&event), "making a timer");
    events.emplace_back(event, cudaEventDestroy);
  }
  check(cudaEventRecord(events[0].get(), device.tail()), "timing a program");
  for (size_t i = 0; i < program.launches.size(); i++) {
    check(program.launches[i].enqueue(false), "launching " + program.launches[i].name);
    check(cudaEventRecord(events[i + 1].get(), device.stream), "timing a program");
  }
  device.wait("running a program");
  for (size_t i = 0; i < program.launches.size(); i++) {
    check(cudaEventElapsedTime(milliseconds + i, events[i].get(), events[i + 1].get()), "timing a program");
  }
}

}  // namespace host
