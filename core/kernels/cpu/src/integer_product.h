// A product in integers, for x86. Each group of inputs is rounded under one scale, and then an instruction multiplies
// two or four times as many weights as in float32.
#pragma once

#include "float_product.h"
#include "integer_dots.h"

#ifdef __AVX2__

namespace tomlm {

constexpr int kIntegerGroup = 32;

template <class Combine>
INLINE int32_t Across(__m256i lanes, const Combine& combine) {
  lanes = combine(lanes, _mm256_permute2x128_si256(lanes, lanes, 1));
  lanes = combine(lanes, _mm256_shuffle_epi32(lanes, 0b01001110));
  return _mm256_cvtsi256_si32(combine(lanes, _mm256_shuffle_epi32(lanes, 0b10110001)));
}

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
    const auto larger = [](__m256i a, __m256i b) { return _mm256_max_epi32(a, b); };
    const auto add = [](__m256i a, __m256i b) { return _mm256_add_epi32(a, b); };
    __m256i tops = {}, sums = {}, codes[4];
    // Compared as integers, a NaN is the largest, and so reaches the scale.
    UNROLL for (int i = 0; i < 4; ++i) tops = larger(tops, Read<__m256i>(x + 8 * i) & _mm256_set1_epi32(0x7fffffff));
    const int32_t top = Across(tops, larger);
    const float peak = std::max(Read<float>(&top), 1e-30f), inverse = Math::kLargest / peak;
    UNROLL for (int i = 0; i < 4; ++i) {
      codes[i] = _mm256_cvtps_epi32(Read<__m256>(x + 8 * i) * inverse);
      sums = add(sums, codes[i]);
    }
    Math::Pack(codes, staged.steps[0]);
    staged.offset = 0u - Math::kBias * static_cast<uint32_t>(Across(sums, add));
    staged.scale = peak * (1.0f / Math::kLargest);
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
