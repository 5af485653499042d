// A ring of shared-memory stages that one warp fills and others drain. Hopper fills a stage with bulk copies,
// earlier GPUs with cp.async.
#pragma once

#include "common.cuh"

// True in one lane. The whole warp calls it.
MF_DEVICE bool isLeader() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
#else
  return laneId() == 0;
#endif
}

// True in the lanes of a warp that fill stages and prefetch ranges: one on Hopper, and otherwise all.
MF_DEVICE bool isFiller() {
#if __CUDA_ARCH__ >= 900
  return isLeader();
#else
  return true;
#endif
}

// Starts one lane's copy of 16 bytes to shared memory, or of zeros if not `wanted`.
MF_DEVICE void copy16(void* to, const void* from, bool wanted = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(sharedAddress(to)), "l"(from),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// Closes a group of this lane's copies, empty or not.
MF_DEVICE void closeCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once no more than the latest PENDING groups are under way.
template <int PENDING>
MF_DEVICE void awaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

MF_DEVICE void awaitAllCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts bringing `bytes` into the L2 cache. Only Hopper has a use for it.
MF_DEVICE void prefetchRange(const void* from, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Orders this thread's use of shared memory with bulk copies and warp-group matmuls. An mbarrier arrival can
// overtake loads that are still queued, so release a stage only after its values are used, or after this.
MF_DEVICE void fenceCopies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
// Threads that have exited are not waited for.
MF_DEVICE void arriveInCluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
MF_DEVICE void awaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// An arrival that does not wait for the thread's stores. After the fence it vouches for new mbarriers.
MF_DEVICE void arriveUnordered() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
MF_DEVICE void fenceBarriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
#endif

struct Barrier {
  uint64_t state;

  MF_DEVICE void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(sharedAddress(this)), "r"(arrivals) : "memory");
  }

  MF_DEVICE void arrive() {
    asm volatile("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(sharedAddress(this)) : "memory");
  }

  // Without a branch, which would keep the compiler from overlapping what lies on either side.
  MF_DEVICE void arriveIf(bool wanted) {
    asm volatile(
        "{.reg .pred p; .reg .b64 s; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(
            sharedAddress(this)),
        "r"(uint32_t(wanted))
        : "memory");
  }

  // An arrival once the thread's cp.async copies so far have landed.
  MF_DEVICE void arriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(sharedAddress(this)) : "memory");
  }

  // One arrival for the calling warp, once all its lanes are done with the stage.
  MF_DEVICE void arriveWarp() {
    __syncwarp();
    if (isLeader()) arrive();
  }

  // Whether the phase of this parity is complete. Asked early, it hides the latency of a wait.
  MF_DEVICE bool passed(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{.reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
        : "=r"(done)
        : "r"(sharedAddress(this)), "r"(parity)
        : "memory");
    return done;
  }

  // Returns once the phase of this parity is complete.
  MF_DEVICE void wait(uint32_t parity) {
#if __CUDA_ARCH__ >= 900
#define MF_POLL "mbarrier.try_wait.parity.shared.b64"
#else
#define MF_POLL "mbarrier.test_wait.parity.shared.b64"
#endif
    asm volatile("{.reg .pred done; AGAIN: " MF_POLL
                 " done, [%0], %1; @!done bra AGAIN;}" ::"r"(sharedAddress(this)),
                 "r"(parity)
                 : "memory");
#undef MF_POLL
  }
};

// Completes when a stage has landed. A warp's fillers call copy() any number of times, then arriveExpecting()
// once.
struct FillBarrier : Barrier {
#if __CUDA_ARCH__ >= 900
  static constexpr int FILLERS = 1;

  // STREAM marks data that is read once, so that it does not push activations out of the L2 cache.
  template <bool STREAM = false>
  MF_DEVICE void copy(void* to, const void* from, uint32_t bytes) {
#define MF_BULK "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    if (STREAM) {
      uint64_t policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      asm volatile(MF_BULK ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(sharedAddress(to)), "l"(from),
                   "r"(bytes), "r"(sharedAddress(this)), "l"(policy)
                   : "memory");
    } else {
      asm volatile(MF_BULK " [%0], [%1], %2, [%3];" ::"r"(sharedAddress(to)), "l"(from), "r"(bytes),
                   "r"(sharedAddress(this))
                   : "memory");
    }
#undef MF_BULK
  }

  // Stores to the same place in another block of the cluster, where it counts as a copy of 16 bytes.
  MF_DEVICE void storeInPeer(int rank, float4* to, float4 v) {
    asm volatile(
        "{.reg .u32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [done];}" ::
            "r"(sharedAddress(to)),
        "r"(sharedAddress(this)), "r"(rank), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
        : "memory");
  }

  // `bytes` is the sum over the stage's copies.
  MF_DEVICE void arriveExpecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(sharedAddress(this)), "r"(bytes)
                 : "memory");
  }
#else
  static constexpr int FILLERS = 32;

  template <bool STREAM = false>
  MF_DEVICE void copy(void* to, const void* from, uint32_t bytes) {
    for (uint32_t at = 16 * laneId(); at < bytes; at += 512) {
      copy16(static_cast<char*>(to) + at, static_cast<const char*>(from) + at);
    }
  }

  MF_DEVICE void arriveExpecting(uint32_t) { arriveAfterCopies(); }
#endif

  // The whole block calls this.
  template <int COUNT>
  MF_DEVICE static void initEach(FillBarrier (&barriers)[COUNT], int fillingWarps) {
    if (threadIdx.x < COUNT) barriers[threadIdx.x].init(FILLERS * fillingWarps), fenceCopies();
    __syncthreads();
  }
};

template <int MAX_STAGES>
struct Ring {
  FillBarrier filled[MAX_STAGES];
  Barrier drained[MAX_STAGES];

  // The whole block calls this.
  MF_DEVICE void init(int drainingWarps) {
    if (threadIdx.x < MAX_STAGES) drained[threadIdx.x].init(drainingWarps);
    FillBarrier::initEach(filled, 1);
  }
};

// A stage, and the parity of the lap that it is on.
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  MF_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};
