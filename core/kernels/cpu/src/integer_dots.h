// Dot products of integers: all that the integer products know about an instruction set. In one step, each lane takes
// the dot product of its own 32 bits of weights with 32 bits of inputs that all lanes share.
//
// x86_dots.h and neon_dots.h each define these:
//
//   Rounded, SumOf                    32 inputs as integers under one scale.
//   ByteDots<kFields>                 Products of bytes, for weights that are stored `kFields` to a word. `Round`
//                                     rounds inputs and returns their scale, and `Pack` puts them in the order of the
//                                     steps, of which a word of weights takes `kSteps`.
//   WideByteDots<kFields>             The same, and no int8 or fp4 weights can overflow its sums.
//   ShortDots                         The same for 16 bits, if `kHasShortDots`.
//   kWideByteSums                     Whether `ByteDots` sums in 32 bits. Sums of 16 can overflow.
//   LookUp(table, codes)              The entry of a table of 16 bytes that each byte of a vector names.
//   SumSteps<Dots, kSteps>(dots, x, first, weights_at)
//                                     Sets `dots[row][vector]` to `x[row]->offset` plus the products of `kSteps` steps
//                                     from `first` on: of `x[row]->words[step]` with `weights_at(step, vector)`.
#pragma once

#include "simd.h"

#if defined(__AVX2__)
#include "x86_dots.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "neon_dots.h"
#endif
