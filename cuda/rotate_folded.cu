// rotate_folded: rotate for a matmul with folded scales. A whole row is rounded to int8 under one step.
//
// Work    A block takes rows in turn, with a warp for each chunk. Signs and gains stay in registers, since
//         reading them for every row would double or treble the traffic. So does the row, until its largest
//         entry is known. Eight stages of the transform are two TF32 matmuls, which also leave each lane the
//         bytes that it stores. They keep 11 bits of each operand, and int8 then keeps 8.
// Bound   Bandwidth, 5 bytes an entry.

#include "hadamard.cuh"
#include "mma.cuh"

namespace rotate_folded {

// The lane's part of Sylvester's matrix of 16 points as two A operands, a sign bit for each entry from the
// top. Row m is its row `rowOf(m)`, and column k of operand j its column `columnOf(j, k)`.
template <typename Row, typename Column>
MF_DEVICE uint32_t signsOf(Row rowOf, Column columnOf) {
  uint32_t signs = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int m = laneId() / 4 + 8 * (i % 2), k = laneId() % 4 + 4 * (i / 2 % 2);
    signs |= uint32_t(__popc(rowOf(m) & columnOf(i / 4, k))) << 31 >> i;
  }
  return signs;
}

// `value` with the i-th sign from the top.
MF_DEVICE float withSign(float value, uint32_t signs, int i) {
  return __uint_as_float(__float_as_uint(value) ^ (signs << i & 0x80000000));
}

// Keeps the compiler from unpacking signs ahead of the loop, for which there are too few registers.
MF_DEVICE uint32_t stillPacked(uint32_t signs) {
  asm volatile("" : "+r"(signs));
  return signs;
}

struct Sylvester {
  uint32_t a[2][4];

  MF_DEVICE explicit Sylvester(uint32_t signs) {
#pragma unroll
    for (int i = 0; i < 8; i++) a[i / 4][i % 4] = __float_as_uint(withSign(1.0f, signs, i));
  }

  MF_DEVICE float4 times(float4 b) const {
    float4 d = splat4(0.0f);
    mmaFloats(d, a[0], b.x, b.y);
    mmaFloats(d, a[1], b.z, b.w);
    return d;
  }
};

// Write an input of a chunk as 128 i + 16 s + 4 t + c, with bit n of s as s_n. Lane 4 s + t comes with it as
// entry c of v[i]. The first matmul mixes t and c, and the second s and i_0. It leaves with the lane whose
// bits are i_0 s_2 s_0 c_1 t_1, as entry s_1 c_0 of v[i_2 i_1 t_0].
MF_DEVICE uint32_t signsOfBothMatmuls() {
  const auto bit = [](int value, int from, int to) { return (value >> from & 1) << to; };
  return signsOf([&](int m) { return bit(m, 0, 0) | bit(m, 1, 3) | bit(m, 2, 1) | bit(m, 3, 2); },
                 [](int j, int k) { return 4 * (k % 4) + 2 * j + k / 4; }) |
         signsOf([&](int m) { return bit(m, 0, 0) | bit(m, 1, 2) | bit(m, 2, 3) | bit(m, 3, 1); },
                 [](int j, int k) { return 8 * j + 2 * (k % 4) + k / 4; }) >>
             8;
}

template <int BLOCK>
MF_DEVICE void transformChunk(float4 (&v)[CHUNK_GROUPS], uint32_t bothMatmuls) {
#pragma unroll
  for (int span = 2; span < MIXED_GROUPS<BLOCK>; span *= 2) mixGroups(v, span);
  const Sylvester first(stillPacked(bothMatmuls));
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++) v[i] = first.times(v[i]);
  const Sylvester second(stillPacked(bothMatmuls << 8));
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i += 2) {
    const float4 even = v[i], odd = v[i + 1];
    v[i] = second.times({even.x, even.y, odd.x, odd.y});
    v[i + 1] = second.times({even.z, even.w, odd.z, odd.w});
  }
}

// The stages between the chunks of a Hadamard block. Eight warps at a time pass theirs through shared memory.
template <int BLOCK>
MF_DEVICE void transformAcrossWarps(float4 (&v)[CHUNK_GROUPS]) {
  extern __shared__ __align__(128) char memory[];
  auto& chunks = *reinterpret_cast<float4(*)[8][CHUNK_GROUPS][32]>(memory);
  const int warp = warpId(), first = warp % 8 & -BLOCK_CHUNKS<BLOCK>;
  for (int turn = 0; 256 * turn < blockDim.x; turn++) {
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS && warp / 8 == turn; i++) chunks[warp % 8][i][laneId()] = v[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS && warp / 8 == turn; i++)
      v[i] = acrossChunks<BLOCK>(warp, [&](int other) { return chunks[first + other][i][laneId()]; });
    __syncthreads();
  }
}

// Of magnitudes. As integers, so that a NaN is the largest, and reaches the matmul through the step.
MF_DEVICE float largestInWarp(float own) {
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own)));
}

MF_DEVICE float largestOf(float4 v, float other) {
  const auto larger = [](float a, float b) {
    asm("{.reg .f32 m; abs.f32 m, %1; max.NaN.f32 %0, %0, m;}" : "+f"(a) : "f"(b));
    return a;
  };
  return larger(larger(larger(larger(other, v.x), v.y), v.z), v.w);
}

template <int PROLOGUE, int BLOCK>
__global__ void __maxnreg__(96) kernel(RotateParams p) {
  constexpr bool NORMED = PROLOGUE == PROLOGUE_NORM, GATED = PROLOGUE == PROLOGUE_GATED_HEAD_NORM;
  // Each warp's largest entry and sum of squares, for rows in turn.
  __shared__ float2 statistics[2][32];
  startNext();
  const int warp = warpId(), lane = laneId(), first = warp * K_TILE + 4 * lane;
  // The padding of a row is whole Hadamard blocks, and stays zero.
  const auto isLive = [&](int i) { return BLOCK >= K_TILE || first + i * GROUP < p.width; };
  const auto read = [&](const float* from, int i) {
    return isLive(i) ? load4(from + first + i * GROUP) : splat4(0.0f);
  };
  float4 gains[CHUNK_GROUPS];
  uint32_t signs = 0;
#pragma unroll
  for (int i = 0; i < CHUNK_GROUPS; i++) {
    const float4 own = read(p.signs, i);
    if (NORMED) gains[i] = own * read(p.gain, i);
#pragma unroll
    for (int c = 0; c < 4; c++) signs |= (__float_as_uint((&own.x)[c]) & 0x80000000) >> (4 * i + c);
  }
  if (GATED) gains[0] = load4(p.gain + 4 * lane);
  const uint32_t bothMatmuls = signsOfBothMatmuls();
  awaitInputs();

  // With no prologue there are registers to read the next row during this one.
  float4 next[CHUNK_GROUPS];
  const auto readRow = [&](int row) {
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) next[i] = read(p.x + size_t(row) * p.width, i);
  };
  if (PROLOGUE == PROLOGUE_NONE) readRow(blockIdx.x);
  for (int row = blockIdx.x, turn = 0; row < p.rows; row += gridDim.x, turn ^= 1) {
    const float* gate = p.gate + size_t(row + 1) * p.gateStride - p.width;
    float4 v[CHUNK_GROUPS];
    float squares = 0.0f;
    if (PROLOGUE != PROLOGUE_NONE) readRow(row);
    signs = stillPacked(signs);
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) {
      v[i] = next[i];
      if (GATED) v[i] = gatedHeadNorm(v[i], read(gate, i), p.epsilon) * gains[0];
      if (NORMED) squares = dot4(v[i], v[i], squares), v[i] = v[i] * gains[i];
#pragma unroll
      for (int c = 0; c < 4 && !NORMED; c++) (&v[i].x)[c] = withSign((&v[i].x)[c], signs, 4 * i + c);
    }
    if (PROLOGUE == PROLOGUE_NONE && row + gridDim.x < p.rows) readRow(row + gridDim.x);
    transformChunk<BLOCK>(v, bothMatmuls);
    if constexpr (BLOCK > K_TILE) transformAcrossWarps<BLOCK>(v);

    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i++) largest = largestOf(v[i], largest);
    const float2 own{largestInWarp(largest), NORMED ? sumLanes(squares) : 0.0f};
    if (lane == 0) statistics[turn][warp] = own;
    __syncthreads();
    const float2 statistic = 32 * lane < blockDim.x ? statistics[turn][lane] : float2{};
    largest = largestInWarp(statistic.x);
    if (warp == 0) {
      const float factor = NORMED ? rsqrtf(__fdividef(sumLanes(statistic.y), p.width) + p.epsilon) : 1.0f;
      if (lane == 0)
        stepsOf(p.out, p.rows, blockDim.x / 32 * K_TILE)[row] =
            largest * (HADAMARD_SCALE<BLOCK> / 127) * factor;
    }

    const float perStep = largest > 1e-30f ? __fdividef(127.0f, largest) : 0.0f;
    const auto pair = [&](float low, float high) {
      return __byte_perm(__float_as_uint(fmaf(low, perStep, ROUNDER)),
                         __float_as_uint(fmaf(high, perStep, ROUNDER)), 0x40);
    };
    const auto word = [&](float4 y) { return __byte_perm(pair(y.x, y.z), pair(y.y, y.w), 0x5410); };
    const int piece = (lane >> 1 & 4) | (lane & 2) | (lane >> 2 & 1);
    char* to = static_cast<char*>(p.out) + size_t(warp * CHUNK_GROUPS + lane / 16) * p.rows * SLAB_ROW_BYTES +
               swizzledPiece(row, piece) + 8 * (lane % 2);
#pragma unroll
    for (int i = 0; i < CHUNK_GROUPS; i += 2, to += 2 * p.rows * SLAB_ROW_BYTES)
      *reinterpret_cast<uint2*>(to) = {word(v[i]), word(v[i + 1])};
  }
}

#define MF_ROTATE_FOLDED(BLOCK)                                          \
  MF_KERNEL("rotate_folded_none_" #BLOCK, kernel<PROLOGUE_NONE, BLOCK>); \
  MF_KERNEL("rotate_folded_norm_" #BLOCK, kernel<PROLOGUE_NORM, BLOCK>); \
  MF_KERNEL("rotate_folded_gatedHeadNorm_" #BLOCK, kernel<PROLOGUE_GATED_HEAD_NORM, BLOCK>)
MF_ROTATE_FOLDED(512);
MF_ROTATE_FOLDED(1024);
MF_ROTATE_FOLDED(2048);
MF_ROTATE_FOLDED(4096);

}  // namespace rotate_folded
