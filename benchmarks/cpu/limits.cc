// Prints the most that THREADS threads can read from memory, in GB/s, and can multiply and add, in float32 GFLOP/s.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vector = float __attribute__((vector_size(kBytes)));

constexpr size_t kVectors = (256 << 20) / kBytes, kRounds = 4 << 20;
constexpr int kSums = 12;
thread_local volatile float sink = 1;

template <int kStreams>
void Read(const Vector* from, size_t count) {
  Vector sums[kStreams] = {};
  for (size_t i = 0; i < count / kStreams; ++i) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const Vector* at = from + stream * (count / kStreams) + i;
      __builtin_prefetch(at + 1024 / kBytes, 0, 2);
      sums[stream] += *at;
    }
  }
  for (Vector sum : sums) sink = sum[0] + sum[kBytes / 4 - 1];
}

void Multiply() {
  Vector sums[kSums], factor = Vector{} + sink;
  for (Vector& sum : sums) sum = Vector{} + sink;
  for (size_t round = 0; round < kRounds; ++round) {
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  for (Vector sum : sums) sink = sum[0] + sum[kBytes / 4 - 1];
}

// Linux may leave two short-lived threads on one CPU, so each gets its own share of the CPUs that are allowed.
void TakeCpus([[maybe_unused]] int thread, [[maybe_unused]] int threads) {
#ifdef __linux__
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &cpus) && seen++ % threads != thread) CPU_CLR(cpu, &cpus);
  }
  sched_setaffinity(0, sizeof cpus, &cpus);
#endif
}

template <class Work>
double BestSeconds(int threads, const Work& work) {
  double best = 1e9;
  for (int repeat = 0; repeat < 8; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) {
      team.emplace_back([&, thread] { TakeCpus(thread, threads), work(thread); });
    }
    for (std::thread& member : team) member.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const size_t bytes = threads * kVectors * kBytes;
  auto* const memory = static_cast<Vector*>(std::aligned_alloc(2 << 20, bytes));
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);  // As NumPy does for large weights.
#endif
  std::fill_n(memory, threads * kVectors, Vector{} + 1);
  const auto reading = [&](auto read) {
    return BestSeconds(threads, [&](int thread) { read(&memory[thread * kVectors], kVectors - 1024); });
  };
  const double read = std::min({reading(Read<1>), reading(Read<2>), reading(Read<4>), reading(Read<8>)});
  const double multiply = BestSeconds(threads, [](int) { Multiply(); });
  std::printf("%f %f\n", bytes / read / 1e9, threads * kRounds * kSums * kBytes / 2 / multiply / 1e9);
}
