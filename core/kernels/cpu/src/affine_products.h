// The ways of multiplying one unit of an affine matrix by 32 inputs.
//
// `Stage` turns floats into an `Input`, and `Unpack` turns codes into the `Weights` of one vector of outputs. `Add`
// multiplies some of each. Its arithmetic is the same for any number of rows, so a row never depends on its neighbours.
#pragma once

#include "affine_format.h"

namespace tomlm {

// Unpacks weights to float32 and rounds nothing.
struct AffineFloats {
  struct Input {
    float values[kUnit];
  };
  struct Weights {
    Floats values[kUnit];
  };

  static INLINE void Stage(const float* x, Input& staged) { std::copy_n(x, kUnit, staged.values); }

  template <class Format, int kHalves>
  static INLINE void Unpack(const uint8_t* unit, const uint8_t* table, const Group (&groups)[kHalves], Weights& to) {
    UNROLL for (int step = 0; step < kUnitSteps; ++step) {
      const Words values = Format::Step(unit, step, table);
      const Group& group = groups[step * kHalves / kUnitSteps];
      UNROLL for (int byte = 0; byte < 4; ++byte) {
        const Floats value = ToFloats(Ints(values >> 8 * byte & 255));
        to.values[InputOf(step, byte)] = (value - group.zero) * group.scale + group.offset;
      }
    }
  }

  template <int kRows, int kVectors>
  static INLINE void Add(Floats (&sums)[kRows][kVectors], const Input* const (&x)[kRows], const Weights* weights) {
    Floats dots[kRows][kVectors] = {};
    _Pragma("GCC unroll 4") for (int i = 0; i < kUnit; ++i) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats input = Splat(x[row]->values[i]);
        UNROLL for (int v = 0; v < kVectors; ++v) MultiplyAdd(dots[row][v], input, weights[v].values[i]);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += dots[row][v];
    }
  }
};

#ifdef TOMLM_INTEGER_DOTS

// Inputs of 8 bits. `kRun` steps are summed at a time: unless `kWideByteSums`, more would overflow.
template <int kRun>
struct ByteSteps : ByteDots<8> {
  static constexpr int kWordsPerStep = 1, kStepsPerRun = kRun;
  static INLINE Shorts WeightsFor(const Words* steps, int word) { return Shorts(steps[word]); }
};

// Inputs of 16 bits. Four words of them meet the even bytes of two steps, and then their odd bytes.
template <class Dots>
struct ShortSteps : Dots {
  static constexpr int kWordsPerStep = 2, kStepsPerRun = kUnitSteps;
  static INLINE Shorts WeightsFor(const Words* steps, int word) {
    return Shorts(steps[word / 4 * 2 + word % 2] >> 8 * (word / 2 % 2) & 0x00ff00ff);
  }
};

// Codes of 7 and 8 bits deserve finer inputs. Sums of 16 bits would also saturate on a table's values.
template <class Format>
using StepsFor = std::conditional_t<
    kHasShortDots && (kWideByteSums ? Format::kBits : Format::kValueBits) >= 7, ShortSteps<ShortDots>,
    ByteSteps<kWideByteSums ? kUnitSteps : Format::kValueBits == 6 ? 2 : 4>>;

// Rounds each unit's inputs under one scale. Zeros and offsets then meet the sum of a group's inputs.
template <class Steps, int kHalves>
struct AffineIntegers {
  struct Input {
    int32_t words[kUnitSteps * Steps::kWordsPerStep];
    float scale, totals[kHalves];
    static constexpr int32_t offset = 0;
  };
  struct Weights {
    Words values[kUnitSteps];
    Floats scales[kHalves], offsets[kHalves];
  };

  static INLINE void Stage(const float* x, Input& staged) {
    Rounded codes;
    staged.scale = Steps::Round(x, codes);
    Steps::Pack(codes, staged.words);
    UNROLL for (int half = 0; half < kHalves; ++half) {
      staged.totals[half] = staged.scale * SumOf(codes, half * kUnit / 2, kUnit / kHalves);
    }
  }

  template <class Format>
  static INLINE void Unpack(const uint8_t* unit, const uint8_t* table, const Group (&groups)[kHalves], Weights& to) {
    // Where weights are signed bytes, values of 8 bits are lowered by 128, and so is their zero.
    constexpr uint32_t kLowered = ByteDots<8>::kSignedWeights && Format::kValueBits == 8 ? 128 : 0;
    UNROLL for (int step = 0; step < kUnitSteps; ++step) {
      to.values[step] = Format::Step(unit, step, table) ^ 0x01010101u * kLowered;
    }
    UNROLL for (int half = 0; half < kHalves; ++half) {
      to.scales[half] = groups[half].scale;
      to.offsets[half] = groups[half].offset;
      MultiplyAdd(to.offsets[half], -(groups[half].zero - float{kLowered}), groups[half].scale);
    }
  }

  template <int kRows, int kVectors>
  static INLINE void Add(Floats (&sums)[kRows][kVectors], const Input* const (&x)[kRows], const Weights* weights) {
    constexpr int kSteps = kUnitSteps / kHalves, kRun = std::min(kSteps, Steps::kStepsPerRun);
    UNROLL for (int half = 0; half < kHalves; ++half) {
      Ints dots[kRows][kVectors] = {};
      UNROLL for (int first = half * kSteps; first < (half + 1) * kSteps; first += kRun) {
        AddRun<kRun>(dots, x, weights, first);
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          MultiplyAdd(sums[row][v], ToFloats(dots[row][v]), weights[v].scales[half] * x[row]->scale);
          MultiplyAdd(sums[row][v], weights[v].offsets[half], Splat(x[row]->totals[half]));
        }
      }
    }
  }

  template <int kRun, int kRows, int kVectors>
  static INLINE void AddRun(Ints (&dots)[kRows][kVectors], const Input* const (&x)[kRows], const Weights* weights,
                            int first) {
    Ints run[kRows][kVectors];
    const auto weights_at = [&](int word, int v) INLINE_LAMBDA { return Steps::WeightsFor(weights[v].values, word); };
    SumSteps<Steps, kRun * Steps::kWordsPerStep>(run, x, first * Steps::kWordsPerStep, weights_at);
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kVectors; ++v) dots[row][v] += run[row][v];
    }
  }
};

#endif  // TOMLM_INTEGER_DOTS

}  // namespace tomlm
