// A product in integers, for x86. Each group of inputs is rounded under one scale, and then an instruction multiplies
// two or four times as many weights as in float32.
#pragma once

#include "float_product.h"
#include "integer_dots.h"

#ifdef __AVX2__

namespace tomlm {

constexpr int kIntegerGroup = 32;

// How a format meets its inputs. `Weights` gives those of one step, each raised by `kBias`.
template <class Format>
struct Arithmetic;

template <>
struct Arithmetic<Int8Format> : ShortDots<4> {
  static constexpr int kBias = 0;
  static INLINE Shorts Weights(Words words, int step) { return Shorts(step == 0 ? words << 8 : words) >> 8; }
};

template <>
struct Arithmetic<Fp4Format> : ShortDots<8> {
  static constexpr int kBias = 12;
  static INLINE Shorts Weights(Words words, int step) {
    const __m128i values = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return LookUp(values, Shorts(words >> 4 * step) & 15) & 255;
  }
};

template <>
struct Arithmetic<Int4Format> : ByteDots {
  static constexpr int kBias = 8;
  static INLINE Shorts Weights(Words words, int step) { return Shorts(words >> 4 * step & 0x0f0f0f0f); }
};

template <class Format>
struct IntegerProduct {
  using Math = Arithmetic<Format>;
  static constexpr int kMostRows = kRoomy ? 8 : 4, kTilePanels = kRoomy ? 2 : 1;
  static constexpr int kLines = kIntegerGroup / Format::kFields;

  struct Input {
    int32_t steps[kLines][Math::kSteps];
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
    __m256i codes[4];
    staged.scale = RoundToIntegers(x, Math::kLargest, codes);
    Math::Pack(codes, staged.steps[0]);
    staged.offset = 0u - Math::kBias * static_cast<uint32_t>(SumOf(codes, 4));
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
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (Ints& part : dots[row]) part = Math::Start(Math::kBias ? x[row]->offset : 0);
    }
    __builtin_prefetch(ahead + kLines * pace);
    UNROLL for (int line = 0; line < kLines; ++line, words += kLine) {
      __builtin_prefetch(ahead + line * pace);
      UNROLL for (int step = 0; step < Math::kSteps; ++step) {
        Shorts weights[kParts];
        UNROLL for (int part = 0; part < kParts; ++part) {
          weights[part] = Math::Weights(Read<Words>(words + part * sizeof(Words)), step);
        }
        UNROLL for (int row = 0; row < kRows; ++row) {
          const int32_t& inputs = x[row]->steps[line][step];
          UNROLL for (int part = 0; part < kParts; ++part) Math::Add(dots[row][part], weights[part], inputs);
        }
      }
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Floats scales = ScalesOf<Format>(block, part);
      UNROLL for (int row = 0; row < kRows; ++row) {
        sums[row][part] += ToFloats(Math::Total(dots[row][part], x[row]->offset)) * (scales * x[row]->scale);
      }
    }
  }
};

}  // namespace tomlm

#endif  // __AVX2__
