// A run is read from memory once, and then from the nearest cache. XLA would pass over the whole array for each step.
#include "norm.h"

#include <cmath>

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int64_t kElementsOfTask = 8192;

// The mean of `term(value)` over a run.
template <class Term>
INLINE float MeanOf(const float* x, int64_t span, const Term& term) {
  Floats sums{};
  int64_t at = 0;
  for (; at + kLanes <= span; at += kLanes) sums += term(Load(x + at));
  float total = SumOf(sums);
  for (; at < span; ++at) total += term(x[at]);
  return total / span;
}

void NormalizeRun(const Norm& norm, const float* x, int64_t first_gain, float* out) {
  const int64_t span = norm.span;
  const float centre = norm.centred ? MeanOf(x, span, [](auto value) { return value; }) : 0;
  const float variance = MeanOf(x, span, [&](auto value) { return (value - centre) * (value - centre); });
  const float inverse = 1 / std::sqrt(variance + norm.eps);
  for (int64_t at = 0; at < span; at += kLanes) {
    Floats values = (LoadSome(x + at, span - at) - centre) * inverse;
    if (norm.gain) values *= LoadSome(norm.gain + first_gain + at, span - at);
    if (norm.bias) values += LoadSome(norm.bias + first_gain + at, span - at);
    WriteSome(out + at, values, span - at);
  }
}

}  // namespace

void Normalize(const Norm& norm, const float* x, int64_t runs, float* out) {
  const int64_t share = CeilDiv(kElementsOfTask, norm.span);
  ParallelFor(CeilDiv(runs, share), [&](int64_t task) {
    for (int64_t run = task * share; run < std::min((task + 1) * share, runs); ++run) {
      NormalizeRun(norm, x + run * norm.span, run % norm.period * norm.span, out + run * norm.span);
    }
  });
}

}  // namespace tomlm
