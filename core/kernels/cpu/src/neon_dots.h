// Dot products of integers on Arm, with the dot-product extension and, where the build has it, i8mm. integer_dots.h
// describes each name.
#pragma once

#include "simd.h"

namespace tomlm {

// NEON multiplies 16-bit integers no faster than floats, so every format meets inputs of 8 bits.
constexpr bool kHasShortDots = false, kWideByteSums = true;
struct ShortDots;

using Rounded = int8x16_t[2];

// Rounds 32 inputs to integers of at most `largest`, and returns their scale.
INLINE float RoundToIntegers(const float* x, int largest, Rounded& codes) {
  Floats tops{};  // These maximums keep a NaN, which so reaches the scale.
  UNROLL for (int i = 0; i < 32; i += kLanes) tops = vmaxq_f32(tops, vabsq_f32(Load(x + i)));
  const float peak = std::max(vmaxvq_f32(tops), 1e-30f), inverse = largest / peak;
  const auto four = [&](int at) { return vmovn_s32(vcvtnq_s32_f32(Load(x + at) * inverse)); };
  const auto eight = [&](int at) { return vmovn_s16(vcombine_s16(four(at), four(at + 4))); };
  UNROLL for (int half = 0; half < 2; ++half) codes[half] = vcombine_s8(eight(16 * half), eight(16 * half + 8));
  return peak * (1.0f / largest);
}

// `first` and `count` are multiples of 16.
INLINE int32_t SumOf(const Rounded& codes, int first, int count) {
  int32_t sum = 0;
  UNROLL for (int i = 0; i < count / 16; ++i) sum += vaddlvq_s8(codes[first / 16 + i]);
  return sum;
}

// A word of four fields is one step. Of eight fields, one step takes the even ones and the next the odd ones.
template <int kFields>
struct ByteDots {
  static constexpr int kSteps = kFields / 4;
  static constexpr bool kSignedWeights = true;

  static INLINE float Round(const float* x, Rounded& codes) { return RoundToIntegers(x, 127, codes); }

  static INLINE void Pack(const Rounded& codes, int32_t* to) {
    const uint8x16_t order = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    UNROLL for (int half = 0; half < 2; ++half) {
      Write(to + 4 * half, kSteps == 1 ? codes[half] : vqtbl1q_s8(codes[half], order));
    }
  }
};

template <int kFields>
using WideByteDots = ByteDots<kFields>;

INLINE Shorts LookUp(const uint8_t* table, Shorts codes) {
  return Shorts(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

// A vector holds four steps of a row's inputs, and SDOT takes the step that it needs from there.
INLINE void AddFourSteps(Ints& dots, const Shorts (&weights)[4], Ints inputs) {
  dots = vdotq_laneq_s32(dots, int8x16_t(weights[0]), int8x16_t(inputs), 0);
  dots = vdotq_laneq_s32(dots, int8x16_t(weights[1]), int8x16_t(inputs), 1);
  dots = vdotq_laneq_s32(dots, int8x16_t(weights[2]), int8x16_t(inputs), 2);
  dots = vdotq_laneq_s32(dots, int8x16_t(weights[3]), int8x16_t(inputs), 3);
}

// The first halves of two vectors, side by side, and then their second halves. Done twice, this restores them.
INLINE void PairHalves(Ints& a, Ints& b) {
  const Ints firsts = Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b)));
  b = Ints(vzip2q_s64(int64x2_t(a), int64x2_t(b)));
  a = firsts;
}

#ifdef __ARM_FEATURE_MATMUL_INT8

// SMMLA does the work of two SDOTs: two rows times two outputs, over two steps. But the weights must be interleaved for
// it, which only a tile of four rows or more repays.
constexpr int PairedRows(int rows) { return rows >= 4 ? rows / 2 * 2 : 0; }

// `dots` and `inputs` are those of two rows, after `PairHalves`.
INLINE void AddFourSteps(Ints& low_dots, Ints& high_dots, const Shorts (&weights)[4], const Ints* inputs) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const Ints step = Ints(weights[2 * half]), next = Ints(weights[2 * half + 1]);
    low_dots = vmmlaq_s32(low_dots, int8x16_t(inputs[half]), int8x16_t(vzip1q_s32(step, next)));
    high_dots = vmmlaq_s32(high_dots, int8x16_t(inputs[half]), int8x16_t(vzip2q_s32(step, next)));
  }
}

#else

constexpr int PairedRows(int) { return 0; }

#endif

template <class Dots, int kSteps, int kRows, int kVectors, class Input, class WeightsAt>
INLINE void SumSteps(Ints (&dots)[kRows][kVectors], const Input* const (&x)[kRows], int first,
                     const WeightsAt& weights_at) {
  static_assert(kSteps % 4 == 0);
  constexpr int kPaired = PairedRows(kRows);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    Ints sums[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) sums[row] = Ints{} + x[row]->offset;
    UNROLL for (int row = 0; row < kPaired; row += 2) PairHalves(sums[row], sums[row + 1]);
    UNROLL for (int done = 0; done < kSteps; done += 4) {
      Shorts weights[4];
      UNROLL for (int i = 0; i < 4; ++i) weights[i] = weights_at(first + done + i, v);
      const auto inputs_of = [&](int row) INLINE_LAMBDA { return Read<Ints>(x[row]->words + first + done); };
#ifdef __ARM_FEATURE_MATMUL_INT8
      UNROLL for (int row = 0; row < kPaired; row += 2) {
        Ints inputs[2] = {inputs_of(row), inputs_of(row + 1)};
        PairHalves(inputs[0], inputs[1]);
        AddFourSteps(sums[row], sums[row + 1], weights, inputs);
      }
#endif
      UNROLL for (int row = kPaired; row < kRows; ++row) AddFourSteps(sums[row], weights, inputs_of(row));
    }
    UNROLL for (int row = 0; row < kPaired; row += 2) PairHalves(sums[row], sums[row + 1]);
    UNROLL for (int row = 0; row < kRows; ++row) dots[row][v] = sums[row];
  }
}

}  // namespace tomlm
