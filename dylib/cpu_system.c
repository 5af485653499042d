// The part of cpu_machine.h that depends on the operating system.

#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cpu_machine.h"

enum { HUGE_PAGE = 2 << 20 };
// Buffers of these sizes are cut from slabs, so that a small model's matrices lie in huge pages too.
enum { SLAB_BYTES = 64 << 20, LEAST_CUT = 256 << 10, MOST_CUT = SLAB_BYTES / 4 };

static uint32_t online_processors(void) {
  const long count = sysconf(_SC_NPROCESSORS_ONLN);
  return count > 0 ? (uint32_t)count : 1;
}

#ifdef __APPLE__

#include <pthread/qos.h>
#include <sys/sysctl.h>

static int system_number(const char* name) {
  int value = 0;
  size_t length = sizeof value;
  return sysctlbyname(name, &value, &length, NULL, 0) ? 0 : value;
}

uint32_t default_threads(void) {
  int cores = system_number("hw.perflevel0.physicalcpu");
  if (cores < 1) cores = system_number("hw.physicalcpu");
  return cores > 0 ? (uint32_t)cores : online_processors();
}

void prefer_performance_cores(void) { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }

#else

// Reads up to two numbers from the start of a file, and returns how many there were.
static int read_numbers(const char* folder, const char* name, long numbers[2]) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "re");
  if (!file) return 0;
  const int count = fscanf(file, "%ld %ld", numbers, numbers + 1);
  fclose(file);
  return count < 0 ? 0 : count;
}

static uint32_t allowed_cores(void) {
  cpu_set_t allowed, cores;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return online_processors();
  CPU_ZERO(&cores);
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    char folder[64];
    long siblings[2];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
    CPU_SET(read_numbers(folder, "thread_siblings_list", siblings) ? siblings[0] : cpu, &cores);
  }
  return (uint32_t)CPU_COUNT(&cores);
}

// The processors' worth of time that one control group allows, rounded up, in either version's files.
static size_t quota_of(const char* folder) {
  long limit[2], period[2];
  if (read_numbers(folder, "cpu.max", limit) == 2) {
    period[0] = limit[1];
  } else if (!read_numbers(folder, "cpu.cfs_quota_us", limit) ||
             !read_numbers(folder, "cpu.cfs_period_us", period)) {
    return SIZE_MAX;
  }
  return limit[0] > 0 && period[0] > 0 ? (size_t)((limit[0] - 1) / period[0] + 1) : SIZE_MAX;
}

// The tightest quota among the process's control groups and their ancestors.
static size_t quota(void) {
  size_t least = SIZE_MAX;
  FILE* groups = fopen("/proc/self/cgroup", "re");
  if (!groups) return least;
  char line[PATH_MAX], folder[PATH_MAX + 32];
  while (fgets(line, sizeof line, groups)) {
    // A line is id:controllers:path. Version 2 lists no controllers.
    line[strcspn(line, "\n")] = '\0';
    char* controllers = strchr(line, ':');
    char* path = controllers ? strchr(++controllers, ':') : NULL;
    if (!path) continue;
    *path++ = '\0';
    snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", controllers, path);
    const char* root = folder + strlen("/sys/fs/cgroup");
    for (char* slash; (slash = strrchr(root, '/')); *slash = '\0') least = smaller(least, quota_of(folder));
  }
  fclose(groups);
  return least;
}

uint32_t default_threads(void) { return (uint32_t)smaller(allowed_cores(), quota()); }

// Linux fills the fastest cores first by itself.
void prefer_performance_cores(void) {}

#endif

static size_t whole_pages(size_t bytes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  return bytes == 0 ? page : (bytes + page - 1) / page * page;
}

static char* map_alone(size_t length) {
  const size_t slack = length >= HUGE_PAGE ? HUGE_PAGE : 0;
  char* mapped = mmap(NULL, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) return NULL;
  if (slack == 0) return mapped;

  const size_t before = -(uintptr_t)mapped % HUGE_PAGE;
  if (before > 0) munmap(mapped, before);
  munmap(mapped + before + length, slack - before);
#ifdef MADV_HUGEPAGE
  madvise(mapped + before, length, MADV_HUGEPAGE);
#endif
  return mapped + before;
}

// Each page of a slab is handed out once, and is unmapped with its buffer.
static char* cut_from_slab(size_t length) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static char* next;
  static size_t left;
  pthread_mutex_lock(&mutex);
  if (left < length) {
    if (left > 0) munmap(next, left);
    next = map_alone(SLAB_BYTES);
    left = next ? SLAB_BYTES : 0;
  }
  char* pages = next;
  if (pages) {
    next += length;
    left -= length;
  }
  pthread_mutex_unlock(&mutex);
  return pages;
}

void* map_pages(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return NULL;
  const size_t length = whole_pages(bytes);
  char* cut = length >= LEAST_CUT && length <= MOST_CUT ? cut_from_slab(length) : NULL;
  return cut ? cut : map_alone(length);
}

void unmap_pages(void* pages, size_t bytes) { munmap(pages, whole_pages(bytes)); }

uint64_t nanoseconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}
