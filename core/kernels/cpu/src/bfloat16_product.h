// A product in bfloat16. Inputs are rounded to it, and then an instruction multiplies both weights of a word.
//
// Half of the harm of that rounding comes from the outliers: about one input in a hundred, far larger than the rest.
// What an outlier loses is multiplied too, as a second bfloat16.
#pragma once

#include "bfloat16_dots.h"
#include "float_product.h"

#ifdef TOMLM_BFLOAT16_DOTS

namespace tomlm {

struct Bfloat16Product {
  // A staged row is a pair of inputs for each line, the number of remainders, and each remainder's line and pair.
  using Input = uint32_t;
  static constexpr int kMostRows = 6, kTilePanels = kRoomy ? 4 : 1;
  // An outlier's square is more than this many times the row's mean square, so at most one input in so many is one.
  static constexpr int kRarity = 16;

  static int64_t MostOutliers(const Layout& layout) { return layout.span / kRarity; }
  static int64_t StagedLength(const Layout& layout) { return layout.lines + 1 + 2 * MostOutliers(layout); }

  static void Stage(const Matrix& matrix, const Layout& layout, const float* x, Input* staged) {
    const auto load = [&](int64_t start) INLINE_LAMBDA { return LoadSome(x + start, matrix.inputs - start); };
    Floats squares{};
    for (int64_t start = 0; start < matrix.inputs; start += kLanes) squares += load(start) * load(start);
    const Floats limit = Splat(kRarity * SumOf(squares) / matrix.inputs);

    Input found = 0, *remainders = staged + layout.lines + 1;
    for (int64_t start = 0; start < matrix.inputs; start += kLanes) {
      const Floats inputs = load(start);
      const Bfloat16s rounded = RoundToBfloat16(inputs);
      const int64_t pairs_left = layout.lines - start / 2;
      pairs_left >= kLanes / 2 ? std::memcpy(staged + start / 2, &rounded, sizeof rounded)
                               : std::memcpy(staged + start / 2, &rounded, pairs_left * sizeof(Input));
      const Bfloat16s lost = RoundToBfloat16(inputs - Floats(Words(Widen<uint16_t>(&rounded)) << 16));
      uint32_t outliers = LanesAbove(inputs * inputs, limit);
      for (; outliers && found < MostOutliers(layout); outliers &= outliers - 1, ++found) {
        const int lane = __builtin_ctz(outliers);
        *remainders++ = (start + lane) / 2;
        *remainders++ = Input(lost[lane]) << 16 * (lane % 2);
      }
    }
    staged[layout.lines] = found;
  }

  template <int kRows, int kPanels>
  static NOINLINE void Multiply(const Tile<Input> tile) {
    constexpr int kVectors = kPanels * kParts;
    const auto weights_at = [&](int v, int64_t line) INLINE_LAMBDA {
      return Read<Words>(tile.weights + v / kParts * tile.panel_stride + line * kLine + v % kParts * sizeof(Words));
    };
    Floats sums[kPanels][kRows][kParts] = {};
    for (int64_t line = 0; line < tile.lines; ++line) {
      Words weights[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v % kParts == 0) Prefetch(tile.ahead + v / kParts * tile.panel_stride + line * tile.pace);
        weights[v] = weights_at(v, line);
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Words inputs = Words{} + tile.x[row * tile.x_stride + line];
        UNROLL for (int v = 0; v < kVectors; ++v) AddPairs(sums[v / kParts][row][v % kParts], inputs, weights[v]);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Input* remainder = tile.x + row * tile.x_stride + tile.lines;
      for (Input left = *remainder++; left > 0; --left, remainder += 2) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          AddPairs(sums[v / kParts][row][v % kParts], Words{} + remainder[1], weights_at(v, remainder[0]));
        }
      }
    }
    WriteSums(tile, sums);
  }
};

}  // namespace tomlm

#endif  // TOMLM_BFLOAT16_DOTS
