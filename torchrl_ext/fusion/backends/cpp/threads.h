// Shares work among the threads of torch's pool, and finds out how many of them pay.
#include <fenv.h>
#include <sched.h>
#include <time.h>

constexpr i64 MAX_THREADS = 256;

template <class T> INLINE T load(const T &x) { return __atomic_load_n(&x, __ATOMIC_ACQUIRE); }
template <class T> INLINE void publish(T &x, T value) { __atomic_store_n(&x, value, __ATOMIC_RELEASE); }

// Spins at first, and then lets others have the core: the thread that it waits for may need it.
template <class Ready> INLINE void wait_until(Ready ready) {
  for (i64 spins = 0; !ready(); ++spins) {
    if (spins > 1000) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ __volatile__("isb");
#endif
  }
}

// A leader, which hands out jobs, and helpers. Each thread has its own share of a job's parts, so
// that it meets the same rows again in its cache. It then takes what is left of other shares, so
// nothing waits for a thread that has not begun.
struct Team {
  typedef int (*Work)(void *context, i64 thread, i64 part);
  static constexpr u64 PARTS = 0xffffffff, DISMISSED = ~0ull;

  // A ticket is the number of a job above its count of parts. A claim is the number of a job above
  // the next part of a share, so a thread that comes late can take nothing of the following job.
  alignas(128) u64 ticket = 0;
  Work work;
  void *context;
  i64 threads;
  fenv_t environment;  // torch.set_flush_denormal reaches only the thread that calls it.
  alignas(128) i64 done;
  int fault;
  struct alignas(128) { u64 claim; } shares[MAX_THREADS];

  explicit Team(i64 threads) : threads(threads) {
    fegetenv(&environment);
    for (i64 i = 0; i < threads; ++i) shares[i].claim = 0;
  }

  int lead(Work job, void *its_context, i64 parts) {
    work = job, context = its_context, fault = 0;
    publish(done, 0ll);
    publish(ticket, (ticket | PARTS) + 1 + parts);
    take_part(0, ticket);
    wait_until([&] { return load(done) == parts; });
    return fault;
  }

  void help(i64 thread) {
    fenv_t own;
    fegetenv(&own), fesetenv(&environment);
    for (u64 seen = 0;; take_part(thread, seen)) {
      wait_until([&] { return load(ticket) != seen; });
      if ((seen = load(ticket)) == DISMISSED) break;
    }
    fesetenv(&own);
  }

  void dismiss() { publish(ticket, DISMISSED); }

  void take_part(i64 thread, u64 seen) {
    const u64 job = seen & ~PARTS;
    const i64 parts = seen & PARTS, count = threads < parts ? threads : parts;
    for (i64 i = 0; i < count && thread < count && load(done) < parts; ++i) {
      const i64 share = (thread + i) % count;
      const u64 begin = job + share * parts / count, end = job + (share + 1) * parts / count;
      u64 &claim = shares[share].claim;
      i64 finished = 0;
      for (u64 old; (old = load(claim)) < end;) {
        const u64 next = old < begin ? begin : old;
        if (!__sync_bool_compare_and_swap(&claim, old, next + 1)) continue;
        if (work(context, thread, next - job)) publish(fault, 1);
        ++finished;
      }
      if (finished) __atomic_fetch_add(&done, finished, __ATOMIC_ACQ_REL);
    }
  }
};

INLINE i64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

// More threads are slower if the work is small, or if other programs have the cores. So it is timed
// in windows, and now and then one window tries half or twice as many threads. The wait for the next
// trial doubles whenever one fails.
struct Tuner {
  static constexpr i64 WINDOW = 8000000, LONGEST_WAIT = 64;

  i64 limit, threads;  // The most that there may be, and those of this window.
  i64 best, wait, windows, upwards, time, work;
  double cost;  // Nanoseconds for a unit of work on `best` threads.

  void allow(i64 most) {
    if (most > MAX_THREADS) most = MAX_THREADS;
    if (most != limit) *this = {most, most, most, 2};
  }

  void record(i64 elapsed) {
    if ((time += elapsed) < WINDOW || !work) return;
    const double measured = (double)time / work;
    time = work = 0;
    if (threads != best) {
      const bool better = measured * (threads > best ? 1.04 : 1) < cost;
      wait = better ? 1 : wait < LONGEST_WAIT ? 2 * wait : wait;
      if (better) best = threads, cost = measured;
      else threads = best, upwards = !upwards;
      windows = 0;
      return;
    }
    if (measured > 2 * cost && best > 1 && wait > 2) wait = 2, upwards = false;  // A core was taken.
    cost = cost ? (cost + measured) / 2 : measured;
    if (++windows < wait) return;
    upwards = best == 1 || (upwards && best < limit);
    threads = !upwards ? (best + 1) / 2 : 2 * best < limit ? 2 * best : limit;
  }
};

