// The clock of a warp that brings weights into the L2 cache. Asked for all at once, they fill queues in which
// the small kernels' loads then wait. src/backends/cuda/prefetch.ts plans what is asked for.
#pragma once

#include "../pipeline.cuh"

// Tells the time for each request, until the block's workers are `done`.
struct Pacer {
  Barrier* done;
  uint32_t due;

  MF_DEVICE static uint32_t nanoseconds() {
    uint32_t now;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
    return now;
  }

  // Waits for a turn that lasts `interval`. Once the workers are done it returns false, at once.
  MF_DEVICE bool awaitTurn(uint32_t interval) {
    while (done && int(due - nanoseconds()) > 0) {
      __nanosleep(64);
      if (done->passed(0)) done = nullptr;
    }
    due += interval;
    return done;
  }
};

// Asks for the planned run of a launch's own weights, and then for the first of the next matmul's.
template <typename Params, typename Stream>
MF_DEVICE void prefetchAsPlanned(const Params& p, const Stream& own, const Stream& next, Barrier* done) {
  Pacer pacer{done, Pacer::nanoseconds() + p.prefetchDelay};
  own.prefetch(p.prefetchFrom, p.prefetchTo, p.nanosecondsPerByte, pacer, false);
  next.prefetch(0.0f, p.prefetchNext, p.nanosecondsPerByte, pacer, true);
}
