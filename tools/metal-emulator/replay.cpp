// replay TRACE [OPTIONS]: repeats a recording of abi.cpp, and fails if any read gives other bytes. It is a
// program of its own because TSan cannot be loaded into Bun.

#include <cstdio>
#include <vector>

#include "abi.h"
#include "trace.h"

namespace {

// Reads into `payload`, where the call is a read.
int32_t repeat(mf_handle device, const TraceEntry& entry, std::vector<char>& payload) {
  const uint64_t* a = entry.arguments;
  mf_handle created;
  switch (entry.call) {
    case Call::CREATE_BUFFER:
      return mf_buffer_create(device, a[0], &created);
    case Call::DESTROY_BUFFER:
      mf_buffer_destroy(device, a[0]);
      return MF_OK;
    case Call::WRITE:
      return mf_write(device, a[0], a[1], payload.data(), payload.size());
    case Call::READ:
      return mf_read(device, a[0], a[1], payload.data(), payload.size());
    case Call::COPY:
      return mf_copy(device, a[0], a[1], a[2], a[3], a[4]);
    case Call::CREATE_PROGRAM:
      return mf_program_create(device, reinterpret_cast<mf_launch*>(payload.data()), uint32_t(a[0]),
                               &created);
    case Call::DESTROY_PROGRAM:
      mf_program_destroy(device, a[0]);
      return MF_OK;
    case Call::RUN:
      return mf_submit(device, a[0]);
  }
  return MF_FAILED;
}

int fail(const char* message) {
  fprintf(stderr, "replay: %s\n", message);
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  FILE* trace = argc > 1 ? fopen(argv[1], "rb") : nullptr;
  if (!trace) return fail("Give a file that the emulator wrote with its option trace=FILE.");
  mf_handle device;
  if (mf_open(0, argc > 2 ? argv[2] : "", &device) != MF_OK) return fail(mf_last_error());

  int reads = 0;
  for (TraceEntry entry; fread(&entry, sizeof entry, 1, trace) == 1;) {
    std::vector<char> recorded(entry.payload_bytes);
    if (fread(recorded.data(), 1, recorded.size(), trace) != recorded.size())
      return fail("The trace is cut short.");
    std::vector<char> payload = recorded;
    if (repeat(device, entry, payload) != MF_OK) return fail(mf_last_error());
    if (payload != recorded) return fail("A read differs from the recording.");
    reads += entry.call == Call::READ;
  }
  mf_close(device);
  fclose(trace);
  printf("%d reads match\n", reads);
  return 0;
}
