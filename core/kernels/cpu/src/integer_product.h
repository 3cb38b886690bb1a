// A product in integers. Each group of inputs is rounded under one scale, and then an instruction multiplies two or
// four times as many weights as in float32.
#pragma once

#include "float_product.h"
#include "integer_dots.h"

#ifdef TOMLM_INTEGER_DOTS

namespace tomlm {

constexpr int kIntegerGroup = 32;

// How a format meets inputs of 16 bits, or of 8. `Weights` gives those of one step, each raised by `kBias`.
template <class Format, bool kShortInputs>
struct Arithmetic;

template <class Format>
using ArithmeticFor = Arithmetic<Format, kHasShortDots && !std::is_same_v<Format, Int4Format>>;

template <bool kShortInputs, int kFields>
using DotsFor = std::conditional_t<kShortInputs, ShortDots<kFields>, ByteDots<kFields>>;

template <bool kShortInputs>
struct Arithmetic<Int8Format, kShortInputs> : DotsFor<kShortInputs, 4> {
  static constexpr int kBias = kShortInputs || ByteDots<4>::kSignedWeights ? 0 : 128;
  static INLINE Shorts Weights(Words words, int step) {
    if constexpr (kShortInputs) return Shorts(step == 0 ? words << 8 : words) >> 8;
    return Shorts(words ^ 0x01010101u * kBias);
  }
};

template <bool kShortInputs>
struct Arithmetic<Fp4Format, kShortInputs> : DotsFor<kShortInputs, 8> {
  static constexpr int kBias = 12;
  static constexpr uint8_t kValues[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static INLINE Shorts Weights(Words words, int step) {
    if constexpr (kShortInputs) return LookUp(kValues, Shorts(words >> 4 * step) & 15) & 255;
    return LookUp(kValues, Shorts(words >> 4 * step & 0x0f0f0f0f));
  }
};

// Beside the error of 4-bit weights, that of 8-bit inputs is small.
template <>
struct Arithmetic<Int4Format, false> : ByteDots<8> {
  static constexpr int kBias = 8;
  static INLINE Shorts Weights(Words words, int step) { return Shorts(words >> 4 * step & 0x0f0f0f0f); }
};

template <class Format>
struct IntegerProduct {
  using Math = ArithmeticFor<Format>;
  static constexpr int kMostRows = kRoomy ? 8 : 4, kTilePanels = kRoomy ? 2 : 1;
  static constexpr int kLines = kIntegerGroup / Format::kFields;

  struct Input {
    int32_t words[kLines * Math::kSteps];
    int32_t offset;  // Cancels the bias.
    float scale;
  };

  static int64_t StagedLength(const Layout& layout) { return layout.blocks; }

  static void Stage(const Matrix& matrix, const Layout&, const float* x, Input* staged) {
    int64_t start = 0;
    for (; start + kIntegerGroup <= matrix.inputs; start += kIntegerGroup) StageGroup(x + start, *staged++);
    if (start == matrix.inputs) return;
    float last[kIntegerGroup] = {};
    std::copy(x + start, x + matrix.inputs, last);
    StageGroup(last, *staged);
  }

  static INLINE void StageGroup(const float* x, Input& staged) {
    Rounded codes;
    staged.scale = RoundToIntegers(x, Math::kLargest, codes);
    Math::Pack(codes, staged.words);
    staged.offset = 0u - Math::kBias * static_cast<uint32_t>(SumOf(codes, 0, kIntegerGroup));
  }

  template <int kRows, int kPanels>
  static NOINLINE void Multiply(const Tile<Input> tile) {
    constexpr int kBlockBytes = kPanel * Format::kScaleBytes + kLines * kLine;
    Floats sums[kPanels][kRows][kParts] = {};
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    const Input* x[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) x[row] = tile.x + row * tile.x_stride;
    for (int64_t block = 0; block < tile.blocks; ++block) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const int64_t apart = panel * tile.panel_stride;
        AddBlock(sums[panel], x, weights + apart, ahead + apart, tile.pace);
      }
      UNROLL for (const Input*& row : x) asm("" : "+r"(++row));  // Or GCC keeps an address for every step of every row.
      weights += kBlockBytes;
      ahead += kBlockBytes * tile.pace / kLine;
    }
    WriteSums(tile, sums);
  }

  template <int kRows>
  static INLINE void AddBlock(Floats (&sums)[kRows][kParts], const Input* const (&x)[kRows], const uint8_t* block,
                              const uint8_t* ahead, int64_t pace) {
    const uint8_t* words = block + kPanel * Format::kScaleBytes;
    Ints dots[kRows][kParts];
    __builtin_prefetch(ahead + kLines * pace);
    SumSteps<Math, kLines * Math::kSteps>(dots, x, 0, [&](int step, int part) INLINE_LAMBDA {
      const int line = step / Math::kSteps;
      if (step % Math::kSteps == 0 && part == 0) __builtin_prefetch(ahead + line * pace);
      return Math::Weights(Read<Words>(words + line * kLine + part * sizeof(Words)), step % Math::kSteps);
    });
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Floats scales = ScalesOf<Format>(block, part);
      UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row][part] += ToFloats(dots[row][part]) * (scales * x[row]->scale);
      }
    }
  }
};

}  // namespace tomlm

#endif  // TOMLM_INTEGER_DOTS
