// probe: reads memory as fast as the cores can, as the yardstick for decoding.
//
// Shapes  data [kibibytes * 256], sink [1].
// Work    Kibibytes are divided along x. A task reads several streams at once, which keeps the hardware
//         prefetchers busier than one stream or prefetch instructions do.
// Bound   Memory bandwidth.

#include "vector.h"

enum { PROBE_STREAMS = 4, PROBE_STRIDE = 256 };

static void probe(const void* params, const Task* task) {
  const ProbeParams* p = params;
  const Range kibibytes = share_of(task, p->kibibytes);
  const size_t length = (kibibytes.end - kibibytes.begin) * 1024 / PROBE_STREAMS;
  const char* data = (const char*)p->data + kibibytes.begin * 1024;
  Words seen[PROBE_STREAMS] = {0};
  for (size_t at = 0; at < length; at += PROBE_STRIDE) {
    UNROLL for (size_t stream = 0; stream < PROBE_STREAMS; stream++) {
      const Words* words = (const Words*)(data + stream * length + at);
      UNROLL for (size_t i = 0; i < PROBE_STRIDE / sizeof(Words); i++) seen[stream] ^= words[i];
    }
  }
  uint32_t all = 0;
  for (size_t i = 0; i < PROBE_STREAMS * LANES; i++) all ^= seen[i / LANES][i % LANES];
  __atomic_fetch_xor(p->sink, all, __ATOMIC_RELAXED);
}
