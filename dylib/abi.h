// The C ABI that every native library exports. src/backends/library.ts is its only caller.
//
// A function that returns int32_t gives MF_OK or an error status, and mf_last_error() then says why.
// Nothing aborts the process. One thread at a time may use a device, and its calls take effect in order.

#ifndef MLXFAST_ABI_H
#define MLXFAST_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MF_EXPORT __attribute__((visibility("default")))

enum { MF_ABI_VERSION = 1, MF_MAX_NAME = 48, MF_MAX_BINDINGS = 16, MF_MAX_SCALARS = 24 };
enum { MF_OK = 0, MF_FAILED = 1, MF_OUT_OF_MEMORY = 2 };

// A device, buffer or program. Never 0.
typedef uint64_t mf_handle;

typedef struct {
  mf_handle buffer;  // 0 for an optional argument that is absent.
  uint64_t offset;
} mf_binding;

// One kernel launch. Bindings and scalars are in the order of src/backends/params.ts, so a pointer for each
// binding followed by the scalars is that kernel's parameter struct.
typedef struct {
  char kernel[MF_MAX_NAME];
  uint32_t grid[3];
  uint32_t threads;       // In each block or threadgroup. The CPU ignores it.
  uint32_t shared_bytes;  // Working memory for each block, threadgroup or CPU task.
  uint32_t binding_count;
  uint32_t scalar_count;
  uint32_t reserved;
  mf_binding bindings[MF_MAX_BINDINGS];
  uint32_t scalars[MF_MAX_SCALARS];
} mf_launch;

MF_EXPORT int32_t mf_abi_version(void);

// The calling thread's last error. Valid until its next call.
MF_EXPORT const char* mf_last_error(void);

// Only in the CPU's and CUDA's libraries, for tests, and with no device. The name of the kernel at `index`,
// or null past the last. `variant` names one of the CPU's, which this processor need not support.
MF_EXPORT const char* mf_kernel_name(const char* variant, uint32_t index);

// `threads` is for the CPU; 0 picks. `options` is text whose meaning is the library's own.
MF_EXPORT int32_t mf_open(uint32_t threads, const char* options, mf_handle* device);
// The caller has destroyed every program and buffer first.
MF_EXPORT void mf_close(mf_handle device);

// A JSON object, valid until the next call: name, kernels (the variant in use), units (SMs or
// threads), and usedBytes and totalBytes where the device has memory of its own. A library may add keys.
MF_EXPORT const char* mf_facts(mf_handle device);

// Zero-filled, and aligned to at least 256 bytes.
MF_EXPORT int32_t mf_buffer_create(mf_handle device, uint64_t bytes, mf_handle* buffer);
MF_EXPORT void mf_buffer_destroy(mf_handle device, mf_handle buffer);

// The caller has checked the ranges. Host memory may be reused as soon as a call returns. A read or a write
// should not wait for the last program submitted if that program does not bind the buffer.
MF_EXPORT int32_t mf_write(mf_handle device, mf_handle buffer, uint64_t offset, const void* data,
                           uint64_t bytes);
MF_EXPORT int32_t mf_read(mf_handle device, mf_handle buffer, uint64_t offset, void* data, uint64_t bytes);
MF_EXPORT int32_t mf_copy(mf_handle device, mf_handle from, uint64_t from_offset, mf_handle to,
                          uint64_t to_offset, uint64_t bytes);

// Only in a library whose facts have `"readsFiles": true`. As mf_write, from byte `position` of an open file,
// on several threads. A read that fails is no failure of the device: `error` gets its errno value, or else 0.
MF_EXPORT int32_t mf_write_file(mf_handle device, mf_handle buffer, uint64_t offset, int32_t descriptor,
                                uint64_t position, uint64_t bytes, int32_t* error);

// Each launch sees all that the earlier ones wrote. An unknown kernel is an error here, not at submit.
MF_EXPORT int32_t mf_program_create(mf_handle device, const mf_launch* launches, uint32_t count,
                                    mf_handle* program);
// Only in a library whose facts have `"buildsGraphs": true`. The same without the graph, which takes longer
// to build than it saves in one run.
MF_EXPORT int32_t mf_program_create_once(mf_handle device, const mf_launch* launches, uint32_t count,
                                         mf_handle* program);
MF_EXPORT void mf_program_destroy(mf_handle device, mf_handle program);

// Submit may return before the program has run. Wait returns when everything submitted has.
MF_EXPORT int32_t mf_submit(mf_handle device, mf_handle program);
MF_EXPORT int32_t mf_wait(mf_handle device);

// Runs the program one launch at a time and gives each one's duration.
MF_EXPORT int32_t mf_profile(mf_handle device, mf_handle program, float* milliseconds);

// Only in a library whose facts have `captures`. Starts a GPU capture at `path`, or with null ends it.
MF_EXPORT int32_t mf_capture(mf_handle device, const char* path);

#ifdef __cplusplus
}
#endif

#endif
