// Stack switching for x86-64, with the annotations that the sanitizers need to follow it. The files that
// include this are never instrumented themselves: the build defines FOR_ASAN or FOR_TSAN instead.

#pragma once

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Fiber {
  void* stack_pointer;
  const void* stack;
  size_t stack_bytes;
  void* tsan_state;
};

__attribute__((naked, noinline)) static void swap_stacks(void** /* save */, void* /* resume */) {
  asm("pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15;"
      "movq %rsp, (%rdi); movq %rsi, %rsp;"
      "popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp; ret");
}

// The fiber that was last left.
static Fiber* departed;

// A fiber's entry function calls this first.
inline void arrive() {
#ifdef FOR_ASAN
  __sanitizer_finish_switch_fiber(nullptr, &departed->stack, &departed->stack_bytes);
#endif
}

// Orders no memory in TSan's eyes.
inline void switch_fiber(Fiber& from, Fiber& to) {
  departed = &from;
#ifdef FOR_ASAN
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
#endif
#ifdef FOR_TSAN
  from.tsan_state = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(to.tsan_state, __tsan_switch_to_fiber_no_sync);
#endif
  swap_stacks(&from.stack_pointer, to.stack_pointer);
  arrive();
}

// The next switch to `fiber` calls `entry`, which must not return.
inline void restart(Fiber& fiber, char* stack, size_t stack_bytes, void (*entry)()) {
  const int SAVED_REGISTERS = 6;
  void** top = reinterpret_cast<void**>(stack + stack_bytes);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  fiber.stack_pointer = top - 2 - SAVED_REGISTERS;
  fiber.stack = stack;
  fiber.stack_bytes = stack_bytes;
#ifdef FOR_TSAN
  if (!fiber.tsan_state) fiber.tsan_state = __tsan_create_fiber(0);
#endif
}

// What a fiber did before `release` happens before what another does after `acquire` of the same token.
inline void release([[maybe_unused]] void* token) {
#ifdef FOR_TSAN
  __tsan_release(token);
#endif
}

inline void acquire([[maybe_unused]] void* token) {
#ifdef FOR_TSAN
  __tsan_acquire(token);
#endif
}

}  // namespace emulator
