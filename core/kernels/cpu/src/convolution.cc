// Channels never mix, so each task takes a band of them through every token of the step.
#include "convolution.h"

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int64_t kChannelsOfTask = 512, kTokensAhead = 2;

// `x`, `tails` and `out` start at the band's first channel. `weights` is [tap][kChannelsOfTask].
void ConvolveSequence(const Convolution& convolution, const Batch& batch, int64_t sequence, int64_t width,
                      const float* weights, const float* x, float* tails, float* out) {
  const auto [channels, taps, gap, ring_rows, _] = convolution;
  const int64_t first = batch.offsets[sequence], stop = batch.offsets[sequence + 1];
  if (first == stop) return;
  const int64_t row_of_slot_0 = stop - batch.lengths[sequence];
  float* const ring = tails + batch.table[sequence] * ring_rows * channels;
  thread_local Scratch<const float*> scratch;
  const float** const sources = scratch.Reserve(taps);

  for (int64_t row = first; row < stop; ++row) {
    const int64_t first_tap = std::max<int64_t>(taps - 1 - (row - row_of_slot_0) / gap, 0);
    for (int64_t tap = first_tap; tap < taps; ++tap) {
      const int64_t earlier = row - (taps - 1 - tap) * gap;
      sources[tap] = earlier >= first ? x + earlier * channels : ring + (earlier - row_of_slot_0) % ring_rows * channels;
    }
    for (int64_t at = 0; at < width; at += kLanes) {
      // A band's rows lie pages apart, where the core does not foresee them.
      __builtin_prefetch(x + (row + kTokensAhead) * channels + at);
      __builtin_prefetch(out + (row + kTokensAhead) * channels + at);
      Floats sum{};
      for (int64_t tap = first_tap; tap < taps; ++tap) {
        sum += Load(weights + tap * kChannelsOfTask + at) * LoadSome(sources[tap] + at, width - at);
      }
      WriteSome(out + row * channels + at, sum, width - at);
    }
  }
  for (int64_t row = std::max(first, stop - ring_rows); row < stop; ++row) {
    std::copy_n(x + row * channels, width, ring + (row - row_of_slot_0) % ring_rows * channels);
  }
}

}  // namespace

void Convolve(const Convolution& convolution, const Batch& batch, const float* x, float* tails, float* out) {
  const int64_t channels = convolution.channels, taps = convolution.taps;
  std::fill(out + batch.offsets[batch.sequences] * channels, out + batch.rows * channels, 0.0f);
  ParallelFor(CeilDiv(channels, kChannelsOfTask), [&](int64_t task) {
    const int64_t start = task * kChannelsOfTask, width = std::min(kChannelsOfTask, channels - start);
    thread_local Scratch<float> scratch;
    float* const weights = scratch.Reserve(taps * kChannelsOfTask);
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t at = 0; at < width; ++at) {
        weights[tap * kChannelsOfTask + at] = convolution.weights[(start + at) * taps + tap];
      }
    }
    for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) {
      ConvolveSequence(convolution, batch, sequence, width, weights, x + start, tails + start, out + start);
    }
  });
}

}  // namespace tomlm
