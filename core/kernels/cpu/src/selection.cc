// Nothing is sorted. The least score that makes a shortlist is found by bisection, and one pass keeps what reaches it.
#include "selection.h"

#include <cmath>

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

// An indexer's scores are made for this many pairs at a time, which stay in the cache until they are offered.
constexpr int64_t kTokensOfBlock = 32, kPairsOfBlock = 1 << 17;
constexpr int kSkipped = 4 * kLanes;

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

INLINE bool AnyAbove(const float* scores, float floor) {
  Floats top = Splat(floor);
  UNROLL for (int at = 0; at < kSkipped; at += kLanes) top = Max(Load(scores + at), top);
  return MaxOf(top) > floor;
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
  for (int64_t start = 0; start < offered; start += kSkipped) {
    const int64_t stop = std::min(start + kSkipped, offered);
    if (stop - start == kSkipped && !AnyAbove(scores + start, worst)) continue;
    for (int64_t at = start; at < stop; ++at) add(scores[at], first + at, scores[at] > worst);
  }
  std::fill_n(ranks + size, kLanes, INT32_MIN);

  const int32_t cutoff = size > count ? Cutoff(ranks, size, count) : INT32_MIN;
  int64_t kept = 0, ties = count - CountReaching(ranks, size, cutoff + 1);
  for (int64_t at = 0; at < size && kept < count; ++at) {
    Write(best + kept, Ordered(ranks[at]));
    numbers[kept] = listed[at];
    kept += (ranks[at] > cutoff) | (ranks[at] == cutoff && ties-- > 0);
  }
}

// The first of the block's tokens is in `first_slot`.
void KeepBestOfBlock(const Shortlists& lists, const Indexer& indexer, const Batch& batch, PairBlock pairs,
                     int64_t first_slot, float open_score) {
  const int64_t every = indexer.keys.every, keys = (first_slot + pairs.tokens) / every;
  // Short runs of keys come first, to raise each list's worst score early.
  const int64_t longest = RoundUp(kPairsOfBlock / pairs.tokens, 4 * kPanel), stride = longest + kPanel;
  int64_t run = std::min(RoundUp(8 * lists.count, 16 * kPanel), longest);
  thread_local Scratch<float> scratch;
  float* const scores = scratch.Reserve(pairs.tokens * stride);

  for (; pairs.first_key <= keys; pairs.first_key += run, run = std::min(4 * run, longest)) {
    pairs.keys = std::min(run, keys - pairs.first_key);
    ScoreKeys(indexer, batch, pairs, scores, stride);
    ParallelFor(pairs.tokens, [&](int64_t token) {
      const int64_t closed = (first_slot + token + 1) / every - pairs.first_key;
      const int64_t at = (pairs.first_token + token) * lists.count;
      if (closed < 0) return;
      if (closed < run) scores[token * stride + closed] = open_score;
      KeepBestOfRow(lists.scores + at, lists.numbers + at, lists.count, scores + token * stride,
                    std::min(closed + 1, run), pairs.first_key);
    });
  }
}

}  // namespace

void KeepBestIndexed(const Shortlists& lists, const Indexer& indexer, const Batch& batch, float open_score) {
  std::fill_n(lists.scores, lists.rows * lists.count, -INFINITY);
  std::fill_n(lists.numbers, lists.rows * lists.count, 0);
  for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) {
    const int64_t stop = batch.offsets[sequence + 1];
    for (int64_t first = batch.offsets[sequence]; first < stop; first += kTokensOfBlock) {
      const PairBlock pairs = {sequence, first, std::min(kTokensOfBlock, stop - first), 0, 0};
      KeepBestOfBlock(lists, indexer, batch, pairs, batch.lengths[sequence] - (stop - first), open_score);
    }
  }
}

void KeepBest(const Shortlists& lists, const float* scores, int64_t offered, int32_t first) {
  const int64_t count = lists.count;
  ParallelFor(lists.rows, [&](int64_t row) {
    const int64_t at = row * count;
    KeepBestOfRow(lists.scores + at, lists.numbers + at, count, scores + row * offered, offered, first);
  });
}

}  // namespace tomlm
