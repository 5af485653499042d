// side_project: side_project.cuh in a launch of its own, with the same bits, for more rows than a matmul's
// few spare blocks could finish in its time.
//
// Work    A block has SIDE_OUTPUTS outputs at x, and an even share of the rows at z.
// Bound   What an SM reads from the L2 cache.

#include "side_project.cuh"

namespace side_project {

__global__ void __launch_bounds__(SIDE_THREADS) kernel(DecodeMatmulParams p) {
  extern __shared__ __align__(128) char memory[];
  __shared__ FillBarrier copied[1];
  startNext();
  FillBarrier::initEach(copied, 1);
  const uint32_t first = blockIdx.z * p.rows / gridDim.z;
  p.rows = (blockIdx.z + 1) * p.rows / gridDim.z - first;
  p.sideX += first * p.sideInputs;
  p.sideOut += first * p.sideOutputs;
  projectSide<2, 4>(p, blockIdx.x, memory, copied[0]);
}

MF_KERNEL("side_project", kernel);

}  // namespace side_project
