// Dot products of bfloat16: all that bfloat16_product.h knows about an instruction set.
#pragma once

#include "simd.h"

#ifdef TOMLM_BFLOAT16_DOTS

namespace tomlm {

using Bfloat16s = uint16_t __attribute__((vector_size(2 * kLanes)));

#ifdef __AVX512BF16__

INLINE Bfloat16s RoundToBfloat16(Floats values) { return Bfloat16s(_mm512_cvtneps_pbh(values)); }

// Each lane gains the dot product of its pair of inputs and its pair of weights.
INLINE void AddPairs(Floats& sum, Words inputs, Words weights) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
}

#else

INLINE Bfloat16s RoundToBfloat16(Floats values) { return vreinterpret_u16_bf16(vcvt_bf16_f32(values)); }

INLINE void AddPairs(Floats& sum, Words inputs, Words weights) {
  sum = vbfdotq_f32(sum, vreinterpretq_bf16_u32(weights), vreinterpretq_bf16_u32(inputs));
}

#endif

}  // namespace tomlm

#endif  // TOMLM_BFLOAT16_DOTS
