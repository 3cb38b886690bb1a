// Dot products of integers on x86: AVX2, and AVX-512 with and without VNNI. integer_dots.h describes each name.
#pragma once

#include "simd.h"

namespace tomlm {

constexpr bool kHasShortDots = true;
#ifdef __AVX512VNNI__
constexpr bool kWideByteSums = true;
#else
constexpr bool kWideByteSums = false;
#endif

using Rounded = __m256i[4];

template <class Combine>
INLINE int32_t Across(__m256i lanes, const Combine& combine) {
  lanes = combine(lanes, _mm256_permute2x128_si256(lanes, lanes, 1));
  lanes = combine(lanes, _mm256_shuffle_epi32(lanes, 0b01001110));
  return _mm256_cvtsi256_si32(combine(lanes, _mm256_shuffle_epi32(lanes, 0b10110001)));
}

// Rounds 32 inputs to integers of at most `largest`, and returns their scale. If `kBoundsPairs`, the sum of each pair
// is at most one more than that.
template <bool kBoundsPairs = false>
INLINE float RoundToIntegers(const float* x, int largest, Rounded& codes) {
  const auto larger = [](__m256i a, __m256i b) { return _mm256_max_epi32(a, b); };
  __m256i tops = {};
  // Compared as integers, a NaN is the largest, and so reaches the scale.
  const auto size = [](__m256 values) { return __m256i(values) & _mm256_set1_epi32(0x7fffffff); };
  UNROLL for (int i = 0; i < 4; ++i) {
    const __m256 values = Read<__m256>(x + 8 * i);
    tops = larger(tops, size(values));
    if (kBoundsPairs) tops = larger(tops, size(values + _mm256_permute_ps(values, 0b10110001)));
  }
  const int32_t top = Across(tops, larger);
  const float peak = std::max(Read<float>(&top), 1e-30f), inverse = largest / peak;
  UNROLL for (int i = 0; i < 4; ++i) codes[i] = _mm256_cvtps_epi32(Read<__m256>(x + 8 * i) * inverse);
  return peak * (1.0f / largest);
}

// `first` and `count` are multiples of 16.
INLINE int32_t SumOf(const Rounded& codes, int first, int count) {
  const auto add = [](__m256i a, __m256i b) { return _mm256_add_epi32(a, b); };
  __m256i sums = {};
  UNROLL for (int i = 0; i < count / 8; ++i) sums = add(sums, codes[first / 8 + i]);
  return Across(sums, add);
}

// Products of neighbouring elements, summed in pairs to elements of twice the width.
#ifdef __AVX512F__
INLINE Ints ShortPairs(Shorts a, Shorts b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
INLINE Shorts BytePairs(Shorts a, Shorts b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
#else
INLINE Ints ShortPairs(Shorts a, Shorts b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
INLINE Shorts BytePairs(Shorts a, Shorts b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
#endif

// Inputs of 16 bits are finer than bfloat16. Of each eight, step `j` takes numbers `j` and `j + 4`.
struct ShortDots {
  static INLINE float Round(const float* x, Rounded& codes) { return RoundToIntegers(x, 32767, codes); }

  static INLINE void Pack(const Rounded& codes, int32_t* to) {
    const __m128i order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    UNROLL for (int half = 0; half < 2; ++half) {
      const __m256i packed = _mm256_packs_epi32(codes[2 * half], codes[2 * half + 1]);
      const __m256i in_order = _mm256_permute4x64_epi64(packed, 0b11011000);
      Write(to + 8 * half, _mm256_shuffle_epi8(in_order, _mm256_set_m128i(order, order)));
    }
  }

  static INLINE Ints Start(int32_t offset) { return Ints{} + offset; }
#ifdef __AVX512VNNI__
  static INLINE void Add(Ints& dots, Shorts weights, const int32_t& inputs) {
    asm("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(dots) : "v"(weights), "m"(inputs));
  }
  static INLINE void Add(Ints& dots, Shorts weights, Ints inputs) {
    asm("vpdpwssd %2, %1, %0" : "+v"(dots) : "v"(weights), "v"(inputs));
  }
#else
  static INLINE void Add(Ints& dots, Shorts weights, const int32_t& inputs) { Add(dots, weights, Ints{} + inputs); }
  static INLINE void Add(Ints& dots, Shorts weights, Ints inputs) {
    dots += ShortPairs(weights, Shorts(inputs));
    asm("" : "+v"(dots));  // Or GCC regroups the additions, and spills every product.
  }
#endif
  static INLINE Ints Total(Ints dots, int32_t) { return dots; }
};

// A word of four fields is one step. Of eight fields, one step takes the even ones and the next the odd ones.
template <int kFields>
struct ByteDots {
  static constexpr int kSteps = kFields / 4;
  static constexpr bool kSignedWeights = false;

  static INLINE float Round(const float* x, Rounded& codes) { return RoundToIntegers(x, 127, codes); }

  static INLINE void Pack(const Rounded& codes, int32_t* to) {
    const __m256i low = _mm256_packs_epi32(codes[0], codes[1]), high = _mm256_packs_epi32(codes[2], codes[3]);
    const __m256i quarters = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    const __m256i in_order = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), quarters);
    const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    Write(to, kSteps == 1 ? in_order : _mm256_shuffle_epi8(in_order, _mm256_set_m128i(order, order)));
  }

#ifdef __AVX512VNNI__
  static INLINE Ints Start(int32_t offset) { return Ints{} + offset; }
  static INLINE void Add(Ints& dots, Shorts weights, const int32_t& inputs) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dots) : "v"(weights), "m"(inputs));
  }
  static INLINE void Add(Ints& dots, Shorts weights, Ints inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(dots) : "v"(weights), "v"(inputs));
  }
  static INLINE Ints Total(Ints dots, int32_t) { return dots; }
#else
  // Until the total, each lane is two sums of 16 bits. Eight steps of 4-bit weights fit: 16 * 15 * 127 < 32768.
  static INLINE Ints Start(int32_t) { return Ints{}; }
  static INLINE void Add(Ints& dots, Shorts weights, const int32_t& inputs) { Add(dots, weights, Ints{} + inputs); }
  static INLINE void Add(Ints& dots, Shorts weights, Ints inputs) {
    dots = Ints(Shorts(dots) + BytePairs(weights, Shorts(inputs)));
    asm("" : "+v"(dots));
  }
  static INLINE Ints Total(Ints dots, int32_t offset) { return ShortPairs(Shorts(dots), Shorts{} + 1) + offset; }
#endif
};

#ifdef __AVX512VNNI__
template <int kFields>
using WideByteDots = ByteDots<kFields>;
#else
// Each step's sums are widened at once, so only a pair of products has to fit in 16 bits. Weights are never negative,
// so it does if the pair's inputs sum to at most 128: 255 * 128 < 32768. That costs the inputs a third of a bit.
template <int kFields>
struct WideByteDots : ByteDots<kFields> {
  static INLINE float Round(const float* x, Rounded& codes) { return RoundToIntegers<kFields == 4>(x, 127, codes); }

  static INLINE Ints Start(int32_t offset) { return Ints{} + offset; }
  static INLINE void Add(Ints& dots, Shorts weights, const int32_t& inputs) { Add(dots, weights, Ints{} + inputs); }
  static INLINE void Add(Ints& dots, Shorts weights, Ints inputs) {
    dots += ShortPairs(BytePairs(weights, Shorts(inputs)), Shorts{} + 1);
    asm("" : "+v"(dots));
  }
  static INLINE Ints Total(Ints dots, int32_t) { return dots; }
};
#endif

INLINE Shorts LookUp(const uint8_t* table, Shorts codes) {
  const __m128i entries = Read<__m128i>(table);
#ifdef __AVX512F__
  return Shorts(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, entries), __m512i(codes)));
#else
  return Shorts(_mm256_shuffle_epi8(_mm256_set_m128i(entries, entries), __m256i(codes)));
#endif
}

// A sum goes from `Start` through `Add` to `Total`, and gains the offset on the way.
template <class Dots, int kSteps, int kRows, int kVectors, class Input, class WeightsAt>
INLINE void SumSteps(Ints (&dots)[kRows][kVectors], const Input* const (&x)[kRows], int first,
                     const WeightsAt& weights_at) {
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
}

}  // namespace tomlm
