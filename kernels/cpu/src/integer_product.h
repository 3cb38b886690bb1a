// A product in integers, for AVX2. Each group of inputs is rounded under one scale, and then an instruction multiplies
// two or four times as many weights as in float32.
#pragma once

#include "float_product.h"

#ifdef __AVX2__

namespace tomlm {

constexpr int kIntegerGroup = 32;

template <class Combine>
INLINE int32_t Across(__m256i lanes, const Combine& combine) {
  lanes = combine(lanes, _mm256_permute2x128_si256(lanes, lanes, 1));
  lanes = combine(lanes, _mm256_shuffle_epi32(lanes, 0b01001110));
  return Ints(combine(lanes, _mm256_shuffle_epi32(lanes, 0b10110001)))[0];
}

// How a format meets its inputs. A word is multiplied in `kSteps` steps. `Weights` gives a step's weights, each raised
// by `kBias`, and `Pack` puts the inputs of each step side by side in 32 bits.
template <class Format>
struct Arithmetic;

// Inputs of 16 bits are finer than bfloat16. Step `j` takes fields `j` and `j + kSteps`.
template <int kFields>
struct WideInputs {
  static constexpr int kSteps = kFields / 2, kLargest = 32767;

  static INLINE void Pack(const __m256i (&codes)[4], int32_t* to) {
    const __m128i order = kSteps == 2 ? _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15)
                                      : _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    UNROLL for (int half = 0; half < 2; ++half) {
      const __m256i packed = _mm256_packs_epi32(codes[2 * half], codes[2 * half + 1]);
      const __m256i in_order = _mm256_permute4x64_epi64(packed, 0b11011000);
      Write(to + 8 * half, _mm256_shuffle_epi8(in_order, _mm256_set_m128i(order, order)));
    }
  }
  static INLINE __m256i Multiply(__m256i weights, __m256i inputs) { return _mm256_madd_epi16(weights, inputs); }
  static INLINE __m256i Add(__m256i a, __m256i b) { return _mm256_add_epi32(a, b); }
  static INLINE Ints Total(__m256i dots) { return Ints(dots); }
};

template <>
struct Arithmetic<Int8Format> : WideInputs<4> {
  static constexpr int kBias = 0;
  static INLINE __m256i Weights(__m256i words, int step) {
    return _mm256_srai_epi16(step == 0 ? _mm256_slli_epi16(words, 8) : words, 8);
  }
};

template <>
struct Arithmetic<Fp4Format> : WideInputs<8> {
  static constexpr int kBias = 12;
  static INLINE __m256i Weights(__m256i words, int step) {
    const __m128i values = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    const __m256i codes = _mm256_srli_epi16(words, 4 * step) & _mm256_set1_epi16(15);
    return _mm256_shuffle_epi8(_mm256_set_m128i(values, values), codes) & _mm256_set1_epi16(255);
  }
};

// Beside the error of 4-bit weights, that of 8-bit inputs is small. The steps take the even and the odd fields, and a
// group's products fit in 16-bit lanes: 16 * 15 * 127 < 32768.
template <>
struct Arithmetic<Int4Format> {
  static constexpr int kSteps = 2, kLargest = 127, kBias = 8;

  static INLINE void Pack(const __m256i (&codes)[4], int32_t* to) {
    const __m256i low = _mm256_packs_epi32(codes[0], codes[1]), high = _mm256_packs_epi32(codes[2], codes[3]);
    const __m256i quarters = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const __m256i in_order = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), quarters);
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    Write(to, _mm256_shuffle_epi8(in_order, _mm256_set_m128i(order, order)));
  }
  static INLINE __m256i Weights(__m256i words, int step) {
    return (step == 0 ? words : _mm256_srli_epi16(words, 4)) & _mm256_set1_epi8(15);
  }
  static INLINE __m256i Multiply(__m256i weights, __m256i inputs) { return _mm256_maddubs_epi16(weights, inputs); }
  static INLINE __m256i Add(__m256i a, __m256i b) { return _mm256_add_epi16(a, b); }
  static INLINE Ints Total(__m256i dots) { return Ints(_mm256_madd_epi16(dots, _mm256_set1_epi16(1))); }
};

template <class Format>
struct IntegerProduct {
  using Math = Arithmetic<Format>;
  static constexpr int kMostRows = 4, kLines = kIntegerGroup / Format::kFields;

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
    UNROLL for (int i = 0; i < 4; ++i) tops = larger(tops, __m256i(Read<Ints>(x + 8 * i) & 0x7fffffff));
    const int32_t top = Across(tops, larger);
    const float peak = std::max(Read<float>(&top), 1e-30f), inverse = Math::kLargest / peak;
    UNROLL for (int i = 0; i < 4; ++i) sums = add(sums, codes[i] = _mm256_cvtps_epi32(Load(x + 8 * i) * inverse));
    Math::Pack(codes, staged.steps[0]);
    staged.offset = 0u - Math::kBias * static_cast<uint32_t>(Across(sums, add));
    staged.scale = peak * (1.0f / Math::kLargest);
  }

  template <int kRows, int kPanels>
  static NOINLINE void Multiply(const Tile<Input> tile) {
    constexpr int kBlockBytes = kPanel * Format::kScaleBytes + kLines * kLine;
    Floats sums[kPanels][kRows][kParts] = {};
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    for (const Input* x = tile.x; x < tile.x + tile.blocks; ++x) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const int64_t apart = panel * tile.panel_stride;
        AddBlock(sums[panel], x, tile.x_stride, weights + apart, ahead + apart, tile.pace);
      }
      weights += kBlockBytes;
      ahead += kBlockBytes * tile.pace / kLine;
    }
    WriteSums(tile, sums);
  }

  template <int kRows>
  static INLINE void AddBlock(Floats (&sums)[kRows][kParts], const Input* x, int64_t x_stride, const uint8_t* block,
                              const uint8_t* ahead, int64_t pace) {
    const uint8_t* words = block + kPanel * Format::kScaleBytes;
    __m256i dots[kRows][kParts];
    __builtin_prefetch(ahead + kLines * pace);
    UNROLL for (int line = 0; line < kLines; ++line, words += kLine) {
      __builtin_prefetch(ahead + line * pace);
      UNROLL for (int step = 0; step < Math::kSteps; ++step) {
        const __m256i weights[] = {Math::Weights(Read<__m256i>(words), step),
                                   Math::Weights(Read<__m256i>(words + sizeof(__m256i)), step)};
        UNROLL for (int row = 0; row < kRows; ++row) {
          const __m256i inputs = _mm256_set1_epi32(x[row * x_stride].steps[line][step]);
          UNROLL for (int part = 0; part < kParts; ++part) {
            const __m256i product = Math::Multiply(weights[part], inputs);
            dots[row][part] = line + step == 0 ? product : Math::Add(dots[row][part], product);
            asm("" : "+x"(dots[row][part]));  // Or GCC regroups the additions, and spills every product.
          }
        }
      }
    }
    UNROLL for (int part = 0; part < kParts; ++part) {
      const Floats scales = ScalesOf<Format>(block, part);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Input& input = x[row * x_stride];
        const Ints dot = Math::Total(dots[row][part]) + (Math::kBias ? input.offset : 0);
        sums[row][part] += ToFloats(dot) * (scales * input.scale);
      }
    }
  }
};

}  // namespace tomlm

#endif  // __AVX2__
