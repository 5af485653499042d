// A recording of the calls made to one device. abi.cpp writes it and replay.cpp reads it.

#pragma once

#include <cstdint>

enum class Call : uint64_t {
  CREATE_BUFFER,
  DESTROY_BUFFER,
  WRITE,
  READ,
  COPY,
  CREATE_PROGRAM,
  DESTROY_PROGRAM,
  RUN
};

// Followed by `payload_bytes` bytes: the data written or read, or the launches. Handles count up from 1, so
// a replay gets the same ones.
struct TraceEntry {
  Call call;
  uint64_t arguments[5];
  uint64_t payload_bytes;
};
