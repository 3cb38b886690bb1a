// How the rows of a dense or grouped product are shared out among tasks.
#pragma once

#include "simd.h"

namespace tomlm {

// A core reads memory half as fast again from several places at once, so a task takes panels that lie far apart. The
// next task continues each of those streams.
constexpr int kStreams = 4;
// Bytes fetched ahead of the arithmetic, over all the streams that a tile reads.
constexpr int64_t kPrefetchBytes = 4096;
// Staged inputs that a task multiplies by each of its panels. They should stay in the second-level cache.
constexpr int64_t kBandBytes = 192 << 10;

// Neighbouring rows that go to one expert.
struct Band {
  int64_t expert, first, rows;
};

// The bands that cover the live rows, each of which takes `row_bytes` once staged.
inline std::vector<Band> CutIntoBands(const int32_t* sizes, int64_t experts, int64_t rows, int64_t row_bytes) {
  std::vector<Band> bands;
  const int64_t most = std::max<int64_t>(kBandBytes / row_bytes / 12, 2) * 12;
  for (int64_t expert = 0, live = 0; expert < experts; ++expert) {
    const int64_t stop = live + std::clamp<int64_t>(sizes[expert], 0, rows - live);
    for (; live < stop; live += bands.back().rows) bands.push_back({expert, live, std::min(most, stop - live)});
  }
  return bands;
}

inline int64_t RowsIn(const std::vector<Band>& bands) {
  return bands.empty() ? 0 : bands.back().first + bands.back().rows;
}

}  // namespace tomlm
