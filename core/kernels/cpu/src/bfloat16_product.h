// A product in bfloat16, for x86. Inputs are rounded to it, and then an instruction multiplies both weights of a word.
//
// Half of the harm of that rounding comes from the outliers: about one input in a hundred, far larger than the rest.
// What an outlier loses is multiplied too, as a second bfloat16.
#pragma once

#include "float_product.h"

#ifdef __AVX512BF16__

namespace tomlm {

struct Bfloat16Product {
  // A staged row is a pair of inputs for each line, the number of remainders, and each remainder's line and pair.
  using Input = uint32_t;
  static constexpr int kMostRows = 6, kTilePanels = 4;
  // An outlier's square is more than this many times the row's mean square, so at most one input in so many is one.
  static constexpr int kRarity = 16;

  static int64_t MostOutliers(const Layout& layout) { return layout.span / kRarity; }
  static int64_t StagedLength(const Layout& layout) { return layout.lines + 1 + 2 * MostOutliers(layout); }

  static void Stage(const Matrix& matrix, const Layout& layout, const float* x, Input* staged) {
    const auto count_at = [&](int64_t start) { return std::min<int64_t>(matrix.inputs - start, kLanes); };
    const auto load = [&](int64_t at) { return Floats(_mm512_maskz_loadu_ps((1 << count_at(at)) - 1, x + at)); };
    Floats squares{};
    for (int64_t start = 0; start < matrix.inputs; start += kLanes) squares += load(start) * load(start);
    const Floats limit = Splat(kRarity * SumOf(squares) / matrix.inputs);

    Input found = 0, *remainders = staged + layout.lines + 1;
    for (int64_t start = 0; start < matrix.inputs; start += kLanes) {
      const Floats inputs = load(start);
      const __m256i rounded = __m256i(_mm512_cvtneps_pbh(inputs));
      _mm256_mask_storeu_epi32(staged + start / 2, (1 << CeilDiv(count_at(start), 2)) - 1, rounded);
      const __m256i lost = __m256i(_mm512_cvtneps_pbh(inputs - Floats(Words(Widen<uint16_t>(&rounded)) << 16)));
      uint32_t outliers = _mm512_cmp_ps_mask(inputs * inputs, limit, _CMP_GT_OQ);
      for (; outliers && found < MostOutliers(layout); outliers &= outliers - 1, ++found) {
        const int lane = __builtin_ctz(outliers);
        *remainders++ = (start + lane) / 2;
        *remainders++ = Input(Widen<uint16_t>(&lost)[lane]) << 16 * (lane % 2);
      }
    }
    staged[layout.lines] = found;
  }

  static INLINE void Add(Floats& sum, Words inputs, Words weights) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  }

  template <int kRows, int kPanels>
  static NOINLINE void Multiply(const Tile<Input> tile) {
    const auto weights_at = [&](int panel, int64_t line) {
      return Read<Words>(tile.weights + panel * tile.panel_stride + line * kLine);
    };
    Floats sums[kPanels][kRows][kParts] = {};
    for (int64_t line = 0; line < tile.lines; ++line) {
      Words weights[kPanels];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        __builtin_prefetch(tile.ahead + panel * tile.panel_stride + line * tile.pace);
        weights[panel] = weights_at(panel, line);
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Words inputs = Words{} + tile.x[row * tile.x_stride + line];
        UNROLL for (int panel = 0; panel < kPanels; ++panel) Add(sums[panel][row][0], inputs, weights[panel]);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Input* remainder = tile.x + row * tile.x_stride + tile.lines;
      for (Input left = *remainder++; left > 0; --left, remainder += 2) {
        UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          Add(sums[panel][row][0], Words{} + remainder[1], weights_at(panel, remainder[0]));
        }
      }
    }
    WriteSums(tile, sums);
  }
};

}  // namespace tomlm

#endif  // __AVX512BF16__
