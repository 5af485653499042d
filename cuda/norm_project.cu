// norm_project: out = W norm(x), with W in F32. When decoding, product_decode.cu does this on spare blocks.
//
// Work    One block per DENSE_ROWS x DENSE_OUTPUTS, one warp per 4 x 8.
// Bound   Cache bandwidth: 13 loads for 32 dot products.

#include "norm_project.cuh"

namespace norm_project {

__global__ void __launch_bounds__(384) kernel(NormProjectParams p) {
  startNext();
  awaitInputs();
  const int warp = warpId();
  normProjectTile<4, 8, 2>(p, blockIdx.y * DENSE_ROWS + 4 * (warp % 4),
                           blockIdx.x * DENSE_OUTPUTS + 8 * (warp / 4));
}

MF_KERNEL("norm_project", kernel);

}  // namespace norm_project
