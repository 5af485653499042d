// How the workers of persistent.cu make a matmul's input. Every block makes all of it, with the bits of
// rotate.cu and side_project.cuh, so that a result takes only one trip through global memory.
#pragma once

#include "../rotate.cuh"
#include "../side_project.cuh"
#include "block.cuh"

namespace persistent {

// A rounded group.
struct alignas(16) Input {
  uint32_t quads[32];
  // The step over -CODE_UNIT, and CODE_UNIT times the sum of the integers.
  float scale;
  int offset;

  // The word of quad (s, t). Those of one t lie together, in the order of the fields that meet them.
  MF_DEVICE static int wordOf(int s, int t) { return 8 * t + 2 * (s % 4) + s / 4; }

  MF_DEVICE void setScale(float step, int laneSum) {
    const int sum = __reduce_add_sync(ALL_LANES, laneSum);
    if (laneId() == 0) scale = -step, offset = uint32_t(CODE_UNIT) * sum;
  }
};
static_assert(sizeof(Input) == PERSISTENT_INPUT_BYTES);

// Alternate matmuls share a place after the ring.
MF_DEVICE Input* inputsOf(const Params& p, Record* records, int matmul) {
  return reinterpret_cast<Input*>(records + STAGE * p.stages) + (isNormed(matmul) ? 0 : p.hidden / GROUP);
}

// OUT's input comes from a rotation's launch.
MF_DEVICE void readRotated(const Params& p, Input* inputs, int worker) {
  constexpr ColumnChunk LAYOUT{2};
  constexpr int AT_ONCE = 3;
  const int chunks = chunksOf(p, OUT), group = worker % CHUNK_GROUPS, s = laneId() / 4, t = laneId() % 4;
  const char* x = static_cast<const char*>(p.x) + squaresBytes(chunks);
  awaitInputs();
#pragma unroll 1
  for (int first = worker / CHUNK_GROUPS * AT_ONCE; first < chunks; first += TEAMS * AT_ONCE) {
    uint32_t quads[AT_ONCE];
    float steps[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      const char* chunk = x + min(first + i, chunks - 1) * LAYOUT.bytes();
      quads[i] = reinterpret_cast<const uint32_t*>(chunk + LAYOUT.pieceAt(group, 0, 2 * (s % 4) + s / 4))[t];
      steps[i] = *reinterpret_cast<const float*>(chunk + LAYOUT.scaleAt(group, 0));
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) {
      Input& input = inputs[min(first + i, chunks - 1) * CHUNK_GROUPS + group];
      input.quads[input.wordOf(s, t)] = quads[i];
      input.setScale(steps[i], __dp4a(int(quads[i]), 0x01010101, 0));
    }
  }
}

// The last seven stages of a chunk's transform, and its rounding. Lane l has entries l + 32 i of each group.
// Inlined, it spills registers.
__device__ __noinline__ void rotateChunk(const float* from, Input* inputs) {
  float4 v[CHUNK_GROUPS];
  poll(v, from + 4 * laneId());
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = mixQuad(mixLanes(mixLanes(v[i], 8), 16));
#pragma unroll
  for (int span = 1; span < CHUNK_GROUPS; span *= 2) mixGroups(v, span);
  const uint32_t lane = laneId(), byte = 4 * Input::wordOf(lane / 16, lane / 4 % 4) + lane % 4;
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++) {
    const float step = rotate::divideByStep<false>(v[i], HADAMARD_SCALE<K_TILE>);
    const float4 rounded = v[i] + splat4(ROUNDER);
    const uint32_t (&q)[4] = reinterpret_cast<const uint32_t (&)[4]>(rounded);
#pragma unroll
    for (int j = 0; j < 4; j++)
      reinterpret_cast<char*>(inputs[i].quads + Input::wordOf(2 * j, 0))[byte] = q[j];
    // The bits of ROUNDER overflow out of the offset.
    inputs[i].setScale(step, q[0] + q[1] + q[2] + q[3]);
  }
}

constexpr int MEASURED_GROUPS = 4;

// The squares of a few groups of a norm's input from `first`, and their parts of the block's side output.
MF_DEVICE void measureGroups(const Params& p, Block& block, int matmul, int first) {
  const uint32_t at = first * GROUP + 4 * laneId();
  const bool projects = matmul == NEXT_IN && blockIdx.x < p.sideOutputs;
  float4 weights[MEASURED_GROUPS] = {}, x[MEASURED_GROUPS];
#pragma unroll
  for (int i = 0; i < MEASURED_GROUPS && projects; i++)
    weights[i] =
        load4(p.inGain + at + i * GROUP) * load4(p.sideWeights + blockIdx.x * p.hidden + at + i * GROUP);
  poll(x, Bank(p, p.bank).stream(matmul) + at);
  float sums[2 * MEASURED_GROUPS];
#pragma unroll
  for (int i = 0; i < MEASURED_GROUPS; i++)
    sums[i] = dot4(x[i], x[i]), sums[MEASURED_GROUPS + i] = dot4(x[i], weights[i]);
  const float sum = sumOneOverLanes(sums);
  float* to = laneId() < 4 * MEASURED_GROUPS ? block.squares[matmul / 2][0] : block.sideSums[0];
  if (laneId() % 4 == 0) to[first + laneId() / 4 % MEASURED_GROUPS] = sum;
}

// Every worker calls this, for each matmul after OUT.
MF_DEVICE void makeInput(const Params& p, Block& block, Input* inputs, int matmul, int worker) {
  const int chunks = chunksOf(p, matmul),
            tasks = chunks + isNormed(matmul) * chunks * CHUNK_GROUPS / MEASURED_GROUPS;
#pragma unroll 1
  for (int task = worker; task < tasks; task += WORKERS) {
    if (task < chunks) {
      rotateChunk(Bank(p, p.bank).input(matmul) + task * K_TILE, inputs + task * CHUNK_GROUPS);
    } else {
      measureGroups(p, block, matmul, (task - chunks) * MEASURED_GROUPS);
    }
  }
}

}  // namespace persistent
