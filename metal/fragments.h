// A 16 x 32 x 16 tensor op with its operands and sums in registers, laid out as MLX's nax.h has them.
//
// With the line l and the run r of lanes.h, element e of an operand is row l + 8 * (e / 4) and input
// 4 * r + e % 4. Element e of the sums is row l + 8 * (e / 4 % 2) and output 16 * (e / 8) + 4 * r + e % 4.

#pragma once

#include "lanes.h"
#include "tensors.h"

// A tensor op's rows, and a lane's share of them and of the sums.
enum { OP_ROWS = 16, OWN_ROWS = OP_ROWS / TILE, OWN_SUMS = OP_ROWS * COLUMNS / LANES };

// Where sum `e` is, from row l and output 4 * r. Those of a further tile of rows count on from OWN_SUMS.
INLINE uint sum_row(uint e) { return e / OWN_SUMS * OP_ROWS + e / 4 % 2 * TILE; }

INLINE uint sum_output(uint e) { return e / 8 % 2 * 16 + e % 4; }

// sums += x W^T. `rows` and `weights` have four inputs for each of the lane's OWN_ROWS and OWN_OUTPUTS.
template <typename Element, typename Sum, typename Four>
INLINE void multiply_fragments(thread Sum* sums, thread const Four* rows, thread const Four* weights) {
  constexpr auto descriptor = matmul2d_descriptor(OP_ROWS, COLUMNS, 16, false, true, true,
                                                  matmul2d_descriptor::mode::multiply_accumulate);
  matmul2d<descriptor, execution_simdgroup> matmul;
  auto left = matmul.template get_left_input_cooperative_tensor<Element, Element, Sum>();
  auto right = matmul.template get_right_input_cooperative_tensor<Element, Element, Sum>();
  typedef remove_addrspace_t<decltype(left)> Left;
  typedef remove_addrspace_t<decltype(right)> Right;
  auto result = matmul.template get_destination_cooperative_tensor<Left, Right, Sum>();
  UNROLL for (ushort e = 0; e < 4 * OWN_ROWS; e++) left[e] = rows[e / 4][e % 4];
  UNROLL for (ushort e = 0; e < 4 * OWN_OUTPUTS; e++) right[e] = weights[e / 4][e % 4];
  UNROLL for (ushort e = 0; e < OWN_SUMS; e++) result[e] = sums[e];
  matmul.run(left, right, result);
  UNROLL for (ushort e = 0; e < OWN_SUMS; e++) sums[e] = result[e];
}

// Leaves a strand's totals for `join_strands`, or on a later turn adds them. `strand` is at the lane's first.
INLINE void keep_strand(threadgroup float4* strand, thread const float* totals, uint turn) {
  UNROLL for (uint e = 0; e < OWN_SUMS; e += 4) {
    uint at = (sum_row(e) * COLUMNS + sum_output(e)) / 4;
    float4 total = float4(totals[e], totals[e + 1], totals[e + 2], totals[e + 3]);
    strand[at] = turn == 0 ? total : strand[at] + total;
  }
}
