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
