// Dot products of integers: all that the integer products know about an instruction set. In one step, each lane takes
// the dot product of its own 32 bits of weights with 32 bits of inputs that all lanes share.
//
// x86_dots.h and neon_dots.h each define:
//
//   Rounded, RoundToIntegers, SumOf   32 inputs as integers under one scale.
//   ByteDots<kFields>                 Products of bytes, for weights that are stored `kFields` to a word.
//   ShortDots<kFields>                The same for 16 bits, if `kHasShortDots`.
//   kWideByteSums                     Whether products of bytes are summed in 32 bits. Sums of 16 can overflow.
//   LookUp                            The entry of a table of 16 bytes that each byte of a vector names.
//
// A `Dots` type rounds inputs to at most `kLargest`, and `Pack` puts them in the order of the steps, of which a word of
// weights takes `kSteps`. A sum goes from `Start` through `Add` to `Total`, and gains `offset` on the way.
#pragma once

#include "simd.h"

#ifdef TOMLM_INTEGER_DOTS

#ifdef __AVX2__
#include "x86_dots.h"
#else
#include "neon_dots.h"
#endif

namespace tomlm {

// For each row and each vector of outputs: the row's `offset`, plus the products of `kSteps` steps from `first` on.
// A row's inputs for a step are `words[step]`, and `weights_at(step, vector)` gives the weights.
template <class Dots, int kSteps, int kRows, int kVectors, class Input, class WeightsAt>
INLINE void SumSteps(Ints (&dots)[kRows][kVectors], const Input* const (&x)[kRows], int first,
                     const WeightsAt& weights_at) {
#ifdef __ARM_NEON
  SumStepsByLane<kSteps>(dots, x, first, weights_at);
#else
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (Ints& dot : dots[row]) dot = Dots::Start(x[row]->offset);
  }
  UNROLL for (int done = 0; done < kSteps; ++done) {
    const int step = first + done;
    Shorts weights[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = weights_at(step, v);
    UNROLL for (int row = 0; row < kRows; ++row) {
      // An instruction can read its inputs from memory, but inputs that several share are read once, to a register.
      const int32_t& inputs = x[row]->words[step];
      if constexpr (kVectors == 1) {
        Dots::Add(dots[row][0], weights[0], inputs);
      } else {
        UNROLL for (int v = 0; v < kVectors; ++v) Dots::Add(dots[row][v], weights[v], Ints{} + inputs);
      }
    }
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (Ints& dot : dots[row]) dot = Dots::Total(dot, x[row]->offset);
  }
#endif
}

}  // namespace tomlm

#endif  // TOMLM_INTEGER_DOTS
