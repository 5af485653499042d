// persistent: the four matmuls between two mixers, for one row at `fast`, with the bits of their separate
// launches.
//
// Work    One block per SM. Its filler claims tiles, in order through all four matmuls, and streams their
//         weights into a ring without regard to where a matmul ends. So memory stays busy while workers wait
//         for an input, which they poll and rotate themselves. A block waits only for tiles that running
//         blocks have claimed, so the launch ends however few of its blocks run at once.
// Bound   Memory bandwidth, apart from the pause around the mixer.

#include "filler.cuh"
#include "finisher.cuh"
#include "workers.cuh"

namespace persistent {

// Few enough registers for the delta net to wait on the same SM.
__global__ void __maxnreg__(48) kernel(const __grid_constant__ Params p) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char memory[];
  __shared__ Block shared;
  shared.init();
  Block& block = *pinned(&shared);
  Record* records = pinned(reinterpret_cast<Record*>(memory));
  const int warp = warpId();
  if (warp < WORKERS) {
    work(p, block, records, warp);
  } else if (warp == FINISHER) {
    finish(p, block);
  } else if (warp == FETCHER) {
    fetchOperands(p, block);
  } else if (isLeader()) {
    fill(p, block, records);
  }
#endif
}

// Clears a bank for a program's first.
__global__ void prepare(const __grid_constant__ Params p) {
  awaitInputs();
  clearAndStartNext(p, p.bank);
}

MF_KERNEL("persistent", kernel);
MF_KERNEL("persistent_prepare", prepare);

}  // namespace persistent
