// Takes the place of the CPU library's page mapping. ASan guards the heap and not mapped pages, so an overrun
// of a device buffer would otherwise go unseen.

#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <stdlib.h>

// What dylib/abi.h promises.
enum { ALIGNMENT = 256 };

// calloc leaves a large buffer untouched. The block's own address is kept just before the aligned part.
void* __wrap_map_pages(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return NULL;
  char* block = calloc(1, bytes + ALIGNMENT);
  if (!block) return NULL;
  const size_t before = ALIGNMENT - (uintptr_t)block % ALIGNMENT;
  char* data = block + before;
  ((char**)data)[-1] = block;
  ASAN_POISON_MEMORY_REGION(block, before);
  ASAN_POISON_MEMORY_REGION(data + bytes, ALIGNMENT - before);
  return data;
}

void __wrap_unmap_pages(void* data, size_t bytes) {
  (void)bytes;
  char** block = (char**)data - 1;
  ASAN_UNPOISON_MEMORY_REGION(block, sizeof *block);
  free(*block);
}
