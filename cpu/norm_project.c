// norm_project: out = W norm(x), with W in F32.
//
// Shapes  x [rows, inputs], W [outputs, inputs], out [rows, outputs]. inputs is a multiple of 16.
// Work    Rows are divided along x, and y picks DENSE_OUTPUTS outputs. The norm is taken in the same pass.
// Bound   Memory bandwidth for one row, and the second-level cache for many.
// Oracle  normProject in src/graph/reference/linear.ts.

#include "vector.h"

static void norm_project(const void* params, const Task* task) {
  const NormProjectParams* p = params;
  const size_t first = (size_t)task->y * DENSE_OUTPUTS, count = smaller(DENSE_OUTPUTS, p->outputs - first);
  const float* weights[DENSE_OUTPUTS];
  for (size_t n = 0; n < DENSE_OUTPUTS; n++)
    weights[n] = p->weights + (first + smaller(n, count - 1)) * p->inputs;

  const Range rows = share_of(task, p->rows);
  for (size_t row = rows.begin; row < rows.end; row++) {
    Floats squares = {0}, sums[DENSE_OUTPUTS] = {0};
    for (size_t i = 0; i < p->inputs; i += LANES) {
      const Floats x = load(p->x + row * p->inputs + i), gained = x * load(p->gain + i);
      squares = mul_add(x, x, squares);
      UNROLL for (size_t n = 0; n < DENSE_OUTPUTS; n++) sums[n] =
          mul_add(load(weights[n] + i), gained, sums[n]);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / (float)p->inputs + p->epsilon);
    UNROLL for (size_t n = 0; n < DENSE_OUTPUTS; n++) {
      if (n < count) p->out[row * p->outputs + first + n] = sum_lanes(sums[n]) * scale;
    }
  }
}
