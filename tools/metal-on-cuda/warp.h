// What the stand-in metal_stdlib runs on when clang compiles it for an NVIDIA GPU. A SIMD-group is a warp,
// and a threadgroup is a block.

#pragma once

#define WARP_FUNCTION inline __attribute__((always_inline))

// From NVIDIA's libdevice, since LLVM has no such functions for this target.
extern "C" float __nv_expf(float), __nv_exp2f(float), __nv_logf(float), __nv_sinf(float), __nv_cosf(float);
#define __builtin_elementwise_exp(x) emulator::each<__nv_expf>(x)
#define __builtin_elementwise_log(x) emulator::each<__nv_logf>(x)
#define __builtin_exp2f __nv_exp2f
#define __builtin_sinf __nv_sinf
#define __builtin_cosf __nv_cosf

namespace emulator {

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

template <typename T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <float (*F)(float), typename T>
WARP_FUNCTION T each(T x) {
  return T(F(x));
}

template <float (*F)(float), typename T, int N>
WARP_FUNCTION Vector<T, N> each(Vector<T, N> x) {
  for (int i = 0; i < N; i++) x[i] = T(F(x[i]));
  return x;
}

WARP_FUNCTION unsigned warp_lane() { return __nvvm_read_ptx_sreg_tid_x() % 32u; }

// A lane of an 8 x 8 matrix has two neighbours of one row on both kinds of GPU. Apple takes the row from bits
// 4, 2 and 1 of the lane's index, and NVIDIA from bits 4, 3 and 2. So kernels are given their index with bits
// 1 to 3 rotated, and then `thread_elements()` is also the fragment that a tensor core takes.
WARP_FUNCTION unsigned to_metal_lane(unsigned lane) {
  return (lane & 17) | (lane & 12) >> 1 | (lane & 2) << 2;
}
WARP_FUNCTION unsigned to_warp_lane(unsigned lane) { return (lane & 17) | (lane & 6) << 1 | (lane & 8) >> 2; }

struct Position {
  unsigned group[3];
  unsigned simd_index;
  unsigned lane;
};

WARP_FUNCTION Position position() {
  return {{unsigned(__nvvm_read_ptx_sreg_ctaid_x()), unsigned(__nvvm_read_ptx_sreg_ctaid_y()),
           unsigned(__nvvm_read_ptx_sreg_ctaid_z())},
          __nvvm_read_ptx_sreg_tid_x() / 32u,
          to_metal_lane(warp_lane())};
}

// A kernel's one parameter, as dylib/cuda_program.cuh lays it out.
template <int BUFFERS, typename Scalars>
struct Arguments {
  __attribute__((address_space(1))) void* buffers[BUFFERS];
  Scalars scalars;
};

enum class Wait {
  THREADGROUP_BARRIER,
  SIMD_BARRIER,
  SHUFFLE,
  SHUFFLE_XOR,
  FLOAT_SUM,
  QUAD_SUM,
  FLOAT_MAX,
  UINT_MAX_OF,
  UINT_MIN_OF,
};

WARP_FUNCTION void barrier(Wait scope, bool, int) {
  if (scope == Wait::SIMD_BARRIER) return __nvvm_bar_warp_sync(ALL_LANES);
  __nvvm_bar_sync(0);
}

// The value of warp lane `from`, or with `relative` that of this lane's index XOR `from`.
template <typename T>
WARP_FUNCTION T shuffle(T value, unsigned from, bool relative = false) {
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) {
    word = relative ? __nvvm_shfl_sync_bfly_i32(ALL_LANES, word, from, 31)
                    : __nvvm_shfl_sync_idx_i32(ALL_LANES, word, from, 31);
  }
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}

template <typename T>
WARP_FUNCTION T across_lanes(Wait operation, T value, unsigned argument, int) {
  if (operation == Wait::SHUFFLE || operation == Wait::SHUFFLE_XOR)
    return shuffle(value, to_warp_lane(argument), operation == Wait::SHUFFLE_XOR);
  if (operation == Wait::QUAD_SUM) {
    value += shuffle(value, to_warp_lane(1), true);
    return value + shuffle(value, to_warp_lane(2), true);
  }
  _Pragma("unroll") for (unsigned mask = 1; mask < 32; mask *= 2) {
    T other = shuffle(value, mask, true);
    value = operation == Wait::FLOAT_SUM     ? value + other
            : operation == Wait::UINT_MIN_OF ? __builtin_elementwise_min(value, other)
                                             : __builtin_elementwise_max(value, other);
  }
  return value;
}

}  // namespace emulator
