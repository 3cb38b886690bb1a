// A decode step is hundreds of loops of a few microseconds, so workers spin between loops and sleep only in longer
// gaps. No loop waits for a worker to arrive: whoever is running steals the tasks of whoever is not.
#include "workers.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace tomlm {
namespace {

using Clock = std::chrono::steady_clock;
// How long a waiting thread spins before it sleeps. It never yields, since that gives up its fair share of the CPU.
constexpr auto kSpin = std::chrono::microseconds(100);

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lets threads wait for a condition on atomics, at no cost to the notifier while none of them sleeps.
class Signal {
 public:
  template <class Ready>
  void Await(const Ready& ready) {
    for (const auto start = Clock::now(); Clock::now() - start < kSpin; Relax()) {
      if (ready()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void Notify() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// One thread's run of tasks. The owner takes from the front and thieves from the back.
class alignas(128) Share {
 public:
  void Assign(uint64_t front, uint64_t back) { bounds_.store(back << 32 | front, std::memory_order_release); }

  // A task, or -1 if none is left.
  int64_t Take(bool own) {
    for (uint64_t bounds = bounds_.load(std::memory_order_relaxed);;) {
      const uint32_t front = bounds, back = bounds >> 32;
      if (front == back) return -1;
      if (bounds_.compare_exchange_weak(bounds, own ? bounds + 1 : bounds - (uint64_t{1} << 32))) {
        return own ? front : back - 1;
      }
    }
  }

 private:
  std::atomic<uint64_t> bounds_{0};
};

// Where a worker runs. Linux may leave a worker on its caller's CPU for seconds while another idles, since a thread
// that never blocks is rarely placed again. So the caller moves it.
class alignas(128) Seat {
 public:
  pthread_t thread = {};

#ifdef __linux__
  void Note() {
    if (const int cpu = sched_getcpu(); cpu != cpu_.load(std::memory_order_relaxed)) cpu_ = cpu;
  }

  void MakeWay() {
    const int cpu = sched_getcpu();
    cpu_set_t allowed;
    if (cpu < 0 || cpu != cpu_ || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    cpu_ = -1;
    CPU_CLR(cpu, &allowed);
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);  // Fails harmlessly if no CPU is left.
  }

 private:
  std::atomic<int> cpu_{-1};
#else
  void Note() {}
  void MakeWay() {}
#endif
};

// Adds one to a count for as long as it lives.
class Counted {
 public:
  explicit Counted(std::atomic<size_t>& count) : count_(count) { ++count_; }
  ~Counted() { --count_; }

 private:
  std::atomic<size_t>& count_;
};

class Workers {
 public:
  explicit Workers(int threads) : shares_(threads), seats_(threads) {
    try {
      for (int self = 1; self < threads; ++self) {
        std::thread worker([this, self] { Serve(self); });
        seats_[self].thread = worker.native_handle();
        worker.detach();
      }
    } catch (const std::exception&) {
      // The shares of threads that the system refused get stolen.
    }
  }

  // While another caller has the workers, this one runs its own tasks. It shares what is left once they are free.
  void Run(int64_t count, void (*run)(const void*, int64_t), const void* context) {
    std::unique_lock lock(caller_, std::try_to_lock);
    int64_t first = 0;
    if (!lock) {
      const Counted alone(lone_callers_);
      while (first < count && !lock.try_lock()) run(context, first++);
      if (!lock) return;
    }
    for (Seat& seat : seats_) seat.MakeWay();
    run_ = run;
    context_ = context;
    unfinished_.store(count - first, std::memory_order_relaxed);
    const int64_t threads = shares_.size();
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].Assign(first + CeilShare(count - first, i), first + CeilShare(count - first, i + 1));
    }
    ++loops_;
    started_.Notify();
    Drain(0);
    finished_.Await([this] { return unfinished_ == 0; });
    if (!lacked_memory_) return;
    lacked_memory_ = false;
    throw std::bad_alloc();
  }

 private:
  // Rounding up favours the caller, who starts first.
  int64_t CeilShare(int64_t count, int64_t thread) const {
    return (count * thread + shares_.size() - 1) / shares_.size();
  }

  void Serve(int self) {
    for (uint64_t seen = 0;;) {
      started_.Await([&] { return loops_ != seen; });
      seen = loops_;
      seats_[self].Note();
      Drain(self);
    }
  }

  // For each caller that works alone, one worker gives up its core.
  bool IsNeeded(size_t self) const {
    return self == 0 || self + lone_callers_.load(std::memory_order_relaxed) < shares_.size();
  }

  // A loop can't end while a task is taken and not reported, so `run_` is safe to read exactly then.
  void Drain(int self) {
    int64_t done = 0;
    for (size_t step = 0; step < shares_.size(); ++step) {
      Share& share = shares_[(self + step) % shares_.size()];
      for (int64_t task; IsNeeded(self) && (task = share.Take(step == 0)) >= 0; ++done) RunTask(task);
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.Notify();
  }

  void RunTask(int64_t task) {
    try {
      run_(context_, task);
    } catch (const std::bad_alloc&) {
      lacked_memory_ = true;
    }
  }

  std::vector<Share> shares_;
  std::vector<Seat> seats_;
  alignas(128) std::mutex caller_;
  alignas(128) std::atomic<size_t> lone_callers_{0};
  alignas(128) std::atomic<uint64_t> loops_{0};
  void (*run_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  std::atomic<bool> lacked_memory_{false};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) Signal started_, finished_;
};

std::atomic<int> thread_count{1};

}  // namespace

void SetThreads(int threads) { thread_count = std::max(threads, 1); }

void RunTasks(int64_t count, void (*run)(const void*, int64_t), const void* context) {
  // Never destroyed, since its threads outlive main. They inherit XLA's rounding and denormal modes from this caller.
  static Workers* const workers = new Workers(thread_count);
  if (count > 1) workers->Run(count, run, context);
  if (count == 1) run(context, 0);
}

}  // namespace tomlm
