// Each row is a few passes over logits that stay in cache. Options that a row leaves off cost it nothing.
#include "sampler.h"

#include <cmath>
#include <limits>

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr int32_t kFailed = -1, kOneBits = 0x3f800000;

INLINE bool Any(Ints mask) {
#ifdef __AVX512F__
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

// Calls `body(first token, vector)` for a whole row. Lanes past its end hold -infinity.
template <class Body>
INLINE void ForEach(const float* row, int64_t size, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) body(at, Load(row + at));
  if (at == size) return;
  Floats last = Splat(kNever);
  std::memcpy(&last, row + at, (size - at) * sizeof(float));
  body(at, last);
}

template <class Term>
INLINE float Sum(const float* row, int64_t size, const Term& term) {
  constexpr int64_t kRun = 1024;  // Short sums lose less to rounding.
  double total = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    Floats sums{};
    ForEach(row + start, std::min(kRun, size - start), [&](int64_t, Floats values) { sums += term(values); });
    total += SumOf(sums);
  }
  return total;
}

float Largest(const float* row, int64_t size) {
  Floats tops = Splat(kNever);
  ForEach(row, size, [&](int64_t, Floats values) { tops = Max(values, tops); });
  return MaxOf(tops);
}

float Normaliser(const float* row, int64_t size) {
  const float top = Largest(row, size);
  return top + std::log(Sum(row, size, [&](Floats logits) { return Exp(logits - top); }));
}

void WriteTop(const Logits& logits, const float* row, float normaliser, int32_t* out) {
  const int64_t last = logits.top - 1;
  std::vector<float> best(logits.top, kNever);
  ForEach(row, logits.vocab, [&](int64_t at, Floats values) {
    if (!Any(values > best[last])) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(values[lane] > best[last])) continue;
      int64_t place = last;
      for (; place > 0 && values[lane] > best[place - 1]; --place) {
        best[place] = best[place - 1], out[place] = out[place - 1];
      }
      best[place] = values[lane], out[place] = at + lane;
    }
  });
  for (int64_t place = 0; place <= last; ++place) Write(out + logits.top + place, best[place] - normaliser);
}

void Edit(float* scores, int64_t vocab, const Settings& settings, const Edits& edits, int64_t row) {
  const int32_t* biases = edits.biases + row * 2 * edits.most_biases;
  for (int64_t i = 0; i < edits.most_biases; ++i) {
    if (biases[i] >= 0 && biases[i] < vocab) scores[biases[i]] += Read<float>(biases + edits.most_biases + i);
  }
  const float penalty = settings.repetition_penalty;
  if (penalty != 1 || settings.presence_penalty != 0 || settings.frequency_penalty != 0) {
    const uint16_t* counts = edits.counts + row * vocab;
    for (int64_t token = 0; token < vocab; ++token) {
      if (!counts[token]) continue;
      float& score = scores[token];
      score = score > 0 ? score / penalty : score * penalty;
      if (counts[token] > 1) score -= settings.presence_penalty + settings.frequency_penalty * (counts[token] - 1);
    }
  }
  const int64_t words = CeilDiv(vocab, 32);
  for (int64_t word = 0; word < words; ++word) {
    const uint32_t bits = edits.allowed[row * words + word];
    if (bits == ~0u) continue;
    for (int bit = 0; bit < 32; bit += kLanes) {
      float* at = scores + 32 * word + bit;
      Write(at, Select((((Words{} + (bits >> bit)) >> Words(LaneNumbers())) & 1) != 0, Load(at), Splat(kNever)));
    }
  }
}

float KthLargest(const float* weights, int64_t vocab, int32_t k) {
  int32_t low = 0, high = k > 0 ? kOneBits + 1 : 0;
  while (high - low > 1) {
    const int32_t middle = (low + high) >> 1;
    const float floor = Read<float>(&middle);
    Ints reached{};
    ForEach(weights, vocab, [&](int64_t, Floats values) { reached -= values >= floor; });
    const int32_t count = SumOf(ToFloats(reached));
    if (count >= k) low = middle;
    if (count <= k) high = middle;
  }
  return Read<float>(&low);
}

template <class Bits>
INLINE Bits Mix(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// Finds the token whose weight over an exponential draw is greatest, among the weights that are at least `floor` and
// more than `rejected`.
int32_t GumbelMax(const float* weights, int64_t vocab, const Settings& settings, float floor, float rejected) {
  const uint32_t inner = Mix(settings.seed_low + Mix(settings.position)), outer = Mix(settings.seed_high + inner);
  float greatest = -1;
  int32_t winner = 0;
  ForEach(weights, vocab, [&](int64_t at, Floats values) {
    const Ints eligible = (values >= floor) & (values > rejected);
    if (!Any(eligible)) return;
    const Words bits = Mix(Mix(Words(LaneNumbers() + int32_t(at)) ^ inner) + outer);
    const Floats uniform = (ToFloats(Ints(bits >> 1)) + 0.5f) * 0x1p-31f;
    // An exponential draw is at least the uniform one that it comes from, so very few tokens need a logarithm.
    const Ints hopeful = eligible & (values >= greatest * uniform);
    if (!Any(hopeful)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      const float noisy = hopeful[lane] ? values[lane] / -std::log1p(-uniform[lane]) : -1;
      if (noisy > greatest) greatest = noisy, winner = at + lane;
    }
  });
  return winner;
}

// Overwrites the scores with their weights.
int32_t Draw(float* weights, int64_t vocab, float best, const Settings& settings) {
  const float coldness = 1 / settings.temperature;
  ForEach(weights, vocab, [&](int64_t at, Floats scores) { Write(weights + at, Exp((scores - best) * coldness)); });
  const float floor = KthLargest(weights, vocab, settings.top_k), least = std::max(floor, settings.min_p);
  int32_t winner = GumbelMax(weights, vocab, settings, least, 0);
  if (settings.top_p >= 1) return winner;
  const float total = Sum(weights, vocab, [&](Floats values) { return Select(values >= floor, values, Floats{}); });
  while (true) {
    const float weight = weights[winner];
    const float heavier = Sum(weights, vocab, [&](Floats values) { return Select(values > weight, values, Floats{}); });
    if (!(heavier >= settings.top_p * (1 - 1e-6f) * total && heavier > 0)) return winner;
    winner = GumbelMax(weights, vocab, settings, least, weight);
  }
}

}  // namespace

void Sample(const Logits& logits, const Settings* settings, const Edits& edits, int32_t* out) {
  ParallelFor(logits.live, [&](int64_t index) {
    static thread_local Scratch<float> scratch;
    const int64_t vocab = logits.vocab;
    const float* row = logits.data + index * logits.width;
    float* scores = scratch.Reserve(RoundUp(vocab, 32));
    std::copy_n(row, vocab, scores);
    Edit(scores, vocab, settings[index], edits, index);
    const float normaliser = Normaliser(row, logits.width), best = Largest(scores, vocab);
    int32_t* result = out + index * (2 + 2 * logits.top);
    result[0] = kFailed;
    if (!std::isfinite(normaliser) || !std::isfinite(best)) return;
    const bool is_random = settings[index].temperature > 0;
    result[0] = is_random ? Draw(scores, vocab, best, settings[index])
                          : std::find(scores, scores + vocab, best) - scores;
    Write(result + 1, row[result[0]] - normaliser);
    if (settings[index].top_logprobs > 0) WriteTop(logits, row, normaliser, result + 2);
  });
}

void Score(const Logits& logits, const int32_t* candidates, int64_t count, bool wants_top, int32_t* out) {
  ParallelFor(logits.live, [&](int64_t index) {
    const float* row = logits.data + index * logits.width;
    const float normaliser = Normaliser(row, logits.width);
    int32_t* result = out + index * (count + 2 * logits.top);
    for (int64_t i = 0; i < count; ++i) {
      Write(result + i, row[std::clamp<int64_t>(candidates[index * count + i], 0, logits.width - 1)] - normaliser);
    }
    if (wants_top) WriteTop(logits, row, normaliser, result + count);
  });
}

}  // namespace tomlm
