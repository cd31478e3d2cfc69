// Runs launches. The caller and any threads in `serve` take a launch's tasks one by one, so nobody waits for a thread
// that is asleep.
#include "kernel.h"

#ifdef _WIN32
extern "C" int SwitchToThread();
#define sched_yield SwitchToThread
#else
extern "C" int sched_yield();
#endif

struct Launch {
  void (*kernel)(const void* arguments, Int task);
  Int tasks, bytes;  // of the arguments, which follow
};

constexpr Int SPINS = 64;         // between offers of the core to other processes
constexpr Int IDLE_SPINS = 1 << 15;  // about a millisecond, after which a thread goes to sleep

static struct {
  alignas(128) Int unclaimed;
  const Launch* launch;
  alignas(128) Int unfinished;
  alignas(128) bool taken;
} pool;

// x86 is slow on subnormal numbers, which a decaying state reaches. While this lives, they count as zero.
struct FlushSubnormals {
#ifdef __x86_64__
  u32 before = __builtin_ia32_stmxcsr();
  FlushSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

static void spin(Int count) {
  if (count % SPINS == 0) sched_yield();
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

// Whether there was a task to do. A claimed task keeps its launch from ending, so `pool.launch` is then safe to read.
static bool do_task() {
  Int left = __atomic_load_n(&pool.unclaimed, __ATOMIC_RELAXED);
  while (left > 0) {
    if (__atomic_compare_exchange_n(&pool.unclaimed, &left, left - 1, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      pool.launch->kernel(pool.launch + 1, pool.launch->tasks - left);
      __atomic_fetch_sub(&pool.unfinished, 1, __ATOMIC_RELEASE);
      return true;
    }
  }
  return false;
}

static void share(const Launch* launch) {
  pool.launch = launch;
  __atomic_store_n(&pool.unfinished, launch->tasks, __ATOMIC_RELAXED);
  __atomic_store_n(&pool.unclaimed, launch->tasks, __ATOMIC_RELEASE);
  while (do_task()) {}
  for (Int count = 1; __atomic_load_n(&pool.unfinished, __ATOMIC_ACQUIRE); count++) spin(count);
}

EXPORT void serve() {
  [[maybe_unused]] FlushSubnormals flush;
  for (Int idle = 1; idle < IDLE_SPINS; idle++) {
    if (do_task()) idle = 0;
    else spin(idle);
  }
}

// Launches lie one after the other. A caller that finds the pool taken by another works alone.
EXPORT void run(const char* launches, Int bytes, Int threads) {
  [[maybe_unused]] FlushSubnormals flush;
  bool shared = threads > 1 && !__atomic_test_and_set(&pool.taken, __ATOMIC_ACQUIRE);
  for (const char* next = launches; next < launches + bytes;) {
    auto launch = reinterpret_cast<const Launch*>(next);
    if (shared && launch->tasks > 1) share(launch);
    else for (Int task = 0; task < launch->tasks; task++) launch->kernel(launch + 1, task);
    next += sizeof(Launch) + launch->bytes;
  }
  if (shared) __atomic_clear(&pool.taken, __ATOMIC_RELEASE);
}

// A forked child has none of the threads that were at work.
EXPORT void reset() { pool = {}; }
