// How a dense or grouped product is shared out among tasks, and how their sums become its result.
#pragma once

#include "simd.h"
#include "workers.h"

namespace tomlm {

// A core reads memory half as fast again from several places at once, so a task takes panels that lie far apart. The
// next task continues each of those streams.
constexpr int kStreams = 4;
// Bytes fetched ahead of the arithmetic, over all the streams that a tile reads.
constexpr int64_t kPrefetchBytes = 4096;
// Staged inputs that a task multiplies by each of its panels. They should stay in the second-level cache.
constexpr int64_t kBandBytes = 256 << 10;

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

// A band's rows times `count` neighbouring panels of each stream. The streams are `apart` panels long, and a task
// starts at panel `first` of each.
struct Piece {
  Band band;
  int64_t first, count, apart;
  float* sums;
  int64_t row_stride, stream_stride;

  float* SumsAt(int64_t row, int stream, int64_t panel = 0) const {
    return sums + row * row_stride + stream * stream_stride + panel * kPanel;
  }
};

inline void WriteResult(const Piece& piece, int64_t outputs, const Result& result) {
  constexpr int kRowsAhead = 12;  // Rows lie too far apart for the core to foresee.
  const int64_t width = result.Width(outputs);
  const int streams = result.swiglu ? kStreams / 2 : kStreams;
  for (int stream = 0; stream < streams; ++stream) {
    const int64_t start = (stream * piece.apart + piece.first) * kPanel;
    const int64_t count = std::min(piece.count * kPanel, width - start);
    for (int64_t row = 0; row < piece.band.rows; ++row) {
      const float* sums = piece.SumsAt(row, stream);
      float* const to = result.data + (piece.band.first + row) * width + start;
      __builtin_prefetch(to + kRowsAhead * width, 1);
      for (int64_t at = 0; at < count; at += kLanes) {
        Floats values = Load(sums + at);
        if (result.swiglu) values = values / (1 + Exp(-values)) * Load(piece.SumsAt(row, stream + streams) + at);
        WriteSome(to + at, values, count - at);
      }
    }
  }
}

// Has the workers call `multiply(piece)`, which fills the piece's sums, for pieces of up to `most` panels a stream.
// Of the result's `rows`, those that no band covers become zero.
template <class Multiply>
void ShareOut(const std::vector<Band>& bands, int64_t rows, int64_t outputs, int64_t most, const Result& result,
              const Multiply& multiply) {
  const int64_t width = result.Width(outputs);
  std::fill(result.data + RowsIn(bands) * width, result.data + rows * width, 0.0f);
  const int64_t apart = CeilDiv(outputs, kStreams * kPanel), pieces = CeilDiv(apart, most);
  ParallelFor(bands.size() * pieces, [&](int64_t task) {
    const Band& band = bands[task / pieces];
    const int64_t first = task % pieces * most, count = std::min(most, apart - first);
    if (!result.swiglu && ((kStreams - 1) * apart + first + count) * kPanel <= outputs) {
      float* const own = result.data + band.first * outputs + first * kPanel;
      return multiply(Piece{band, first, count, apart, own, outputs, apart * kPanel});
    }
    // Sums that are still to be gated, or that run past the last output, stay in the thread's own cache.
    static thread_local Scratch<float> summing;
    const int64_t stride = (kStreams * count + 1) * kPanel;
    const Piece piece = {band, first, count, apart, summing.Reserve(band.rows * stride), stride, count * kPanel};
    multiply(piece);
    WriteResult(piece, outputs, result);
  });
}

}  // namespace tomlm
