// Nothing is sorted. The least score that makes a shortlist is found by bisection, and one pass keeps what reaches it.
#include "selection.h"

#include <cmath>

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

// Flipping the low bits of a negative float makes floats compare as integers do. Doing it twice undoes it.
INLINE int32_t Ordered(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// `ranks` goes on to a whole vector, with the least integer.
int64_t CountReaching(const int32_t* ranks, int64_t size, int32_t floor) {
  Ints reached{};
  for (int64_t at = 0; at < size; at += kLanes) reached -= Read<Ints>(ranks + at) >= floor;
  int64_t total = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) total += reached[lane];
  return total;
}

// A floor that exactly `count` ranks reach, or if a tie prevents that, the tied rank.
int32_t Cutoff(const int32_t* ranks, int64_t size, int64_t count) {
  int64_t low = int64_t{INT32_MIN} + 1, high = INT32_MAX;
  while (high - low > 1) {
    const int64_t middle = (low + high) >> 1, reached = CountReaching(ranks, size, middle);
    if (reached == count) return middle;
    (reached > count ? low : high) = middle;
  }
  return low;
}

void KeepBestOfRow(float* best, int32_t* numbers, int64_t count, const float* scores, int64_t offered, int32_t first) {
  thread_local Scratch<int32_t> scratch;
  const int64_t room = count + offered + kLanes;
  int32_t *const ranks = scratch.Reserve(2 * room), *const listed = ranks + room;
  int64_t size = 0;
  // Each candidate is written, and only a worthy one is counted: a branch here would often be mispredicted.
  const auto add = [&](float score, int32_t number, bool is_worthy) {
    const float plain = score + 0.0f;  // The two zeros tie.
    ranks[size] = Ordered(Read<int32_t>(&plain)), listed[size] = number;
    size += is_worthy;
  };
  float worst = INFINITY;
  for (int64_t place = 0; place < count; ++place) {
    add(best[place], numbers[place], best[place] > -INFINITY);
    worst = std::min(worst, best[place]);
  }
  for (int64_t at = 0; at < offered; ++at) add(scores[at], first + at, scores[at] > worst);
  std::fill_n(ranks + size, kLanes, INT32_MIN);

  const int32_t cutoff = size > count ? Cutoff(ranks, size, count) : INT32_MIN;
  int64_t kept = 0, ties = count - CountReaching(ranks, size, cutoff + 1);
  for (int64_t at = 0; at < size && kept < count; ++at) {
    Write(best + kept, Ordered(ranks[at]));
    numbers[kept] = listed[at];
    kept += (ranks[at] > cutoff) | (ranks[at] == cutoff && ties-- > 0);
  }
}

}  // namespace

void KeepBest(const Shortlists& lists, const float* scores, int64_t offered, int32_t first) {
  const int64_t count = lists.count;
  ParallelFor(lists.rows, [&](int64_t row) {
    const int64_t at = row * count;
    KeepBestOfRow(lists.scores + at, lists.numbers + at, count, scores + row * offered, offered, first);
  });
}

}  // namespace tomlm
