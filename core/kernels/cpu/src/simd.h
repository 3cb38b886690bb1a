// Vectors of the widest kind that this build has, and the few helpers that all kernels use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

// Whether this build has instructions for dot products of integers.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#define TOMLM_INTEGER_DOTS
#endif
// Likewise for bfloat16.
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define TOMLM_BFLOAT16_DOTS
#endif

// Accumulators stay in registers only if the loops that index them vanish.
#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

namespace tomlm {

#ifdef __AVX512F__
constexpr int kLanes = 16;
constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns, wrongly, about the forms that take no mask.
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // NEON and SSE2.
#endif
constexpr int kParts = kPanel / kLanes;
constexpr int kLine = 64;
// AVX-512 has twice the registers at twice the width, so tiles can be larger.
constexpr bool kRoomy = kLanes == 16;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

struct Bfloat16 {
  uint16_t bits;
};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
// Room for `width` floats. Rows an odd number of lines apart don't crowd into the same sets of the cache.
constexpr int64_t OddLines(int64_t width) { return (CeilDiv(width, kPanel) | 1) * kPanel; }

template <class T>
INLINE T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void Write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Fetches into the second-level cache. The first can wait for too few lines at once to keep memory busy.
INLINE void Prefetch(const void* from, int64_t bytes = kLine) {
  for (int64_t at = 0; at < bytes; at += kLine) __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Left to choose the form of this instruction, GCC moves sums between registers and runs out of them.
INLINE void MultiplyAdd(Floats& sum, Floats a, Floats b) {
#ifdef __AVX2__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  sum = vfmaq_f32(sum, a, b);
#else
  sum += a * b;
#endif
}

INLINE Floats Splat(float value) { return value - Floats{}; }
INLINE Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats Select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }

INLINE Ints LaneNumbers() {
  Ints lanes{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes;
}

// A bit for each lane in which `a` is the greater.
INLINE uint32_t LanesAbove(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a > b));
#else
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Reads one narrow integer into each lane.
template <class Narrow>
INLINE Ints Widen(const void* from) {
  // GCC splits the generic form in two.
#ifdef __AVX512F__
  if constexpr (std::is_same_v<Narrow, uint16_t>) return Ints(_mm512_maskz_cvtepu16_epi32(kAll, Read<__m256i>(from)));
  if constexpr (std::is_same_v<Narrow, int8_t>) return Ints(_mm512_maskz_cvtepi8_epi32(kAll, Read<__m128i>(from)));
  if constexpr (std::is_same_v<Narrow, uint8_t>) return Ints(_mm512_maskz_cvtepu8_epi32(kAll, Read<__m128i>(from)));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<Narrow, uint16_t>) return Ints(_mm256_cvtepu16_epi32(Read<__m128i>(from)));
  if constexpr (std::is_same_v<Narrow, int8_t>) return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
  if constexpr (std::is_same_v<Narrow, uint8_t>) return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#elif defined(__aarch64__)
  const uint32x2_t bytes = vdup_n_u32(Read<uint32_t>(from));
  if constexpr (std::is_same_v<Narrow, uint16_t>) return Ints(vmovl_u16(Read<uint16x4_t>(from)));
  if constexpr (std::is_same_v<Narrow, int8_t>) return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(bytes))));
  if constexpr (std::is_same_v<Narrow, uint8_t>) return Ints(vmovl_u16(vget_low_u16(vmovl_u8(uint8x8_t(bytes)))));
#endif
  typedef Narrow Vector __attribute__((vector_size(sizeof(Narrow) * kLanes)));
  return __builtin_convertvector(Read<Vector>(from), Ints);
}

INLINE Floats Load(const float* from) { return Read<Floats>(from); }
INLINE Floats Load(const Bfloat16* from) { return Floats(Words(Widen<uint16_t>(from)) << 16); }
INLINE Floats Load(const int8_t* from) { return ToFloats(Widen<int8_t>(from)); }

// Lanes past `count` hold zero.
template <class T>
INLINE Floats LoadSome(const T* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  T some[kLanes] = {};
  std::memcpy(some, from, std::max<int64_t>(count, 0) * sizeof(T));
  return Load(some);
}

INLINE void WriteSome(float* to, Floats values, int64_t count) {
  if (count >= kLanes) return Write(to, values);
  std::memcpy(to, &values, count * sizeof(float));
}

// Finite float16 values.
INLINE Floats LoadHalves(const void* from) {
#ifdef __AVX512F__
  return _mm512_maskz_cvtph_ps(kAll, Read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(Read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(Read<float16x4_t>(from));
#else
  const Ints bits = Widen<uint16_t>(from), size = bits & 0x7fff;
  const Floats magnitude = Select(size < 0x400, ToFloats(size) * 0x1p-24f, Floats((size << 13) + (112 << 23)));
  return Floats(Words(magnitude) | Words(bits & 0x8000) << 16);
#endif
}

template <class Combine>
INLINE float Reduce(Floats values, const Combine& combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    Floats partners{};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) partners[lane] = values[lane ^ half];
    values = combine(values, partners);
  }
  return values[0];
}

INLINE float SumOf(Floats values) { return Reduce(values, [](Floats a, Floats b) { return a + b; }); }
INLINE float MaxOf(Floats values) { return Reduce(values, [](Floats a, Floats b) { return Max(b, a); }); }

template <int kFrom, size_t... kLane>
INLINE Floats Interleave(Floats a, Floats b, std::index_sequence<kLane...>) {
  return Floats{(kLane % 2 ? b : a)[kFrom + kLane / 2]...};
}

// Writes as rows the columns of the square whose rows are `row_at(0)` to `row_at(kLanes - 1)`.
template <class RowAt>
INLINE void TransposeSquare(const RowAt& row_at, float* to, int64_t to_stride) {
  constexpr auto kEachLane = std::make_index_sequence<kLanes>();
  Floats square[kLanes], shuffled[kLanes];
  UNROLL for (int row = 0; row < kLanes; ++row) square[row] = row_at(row);
  UNROLL for (int round = 0; 1 << round < kLanes; ++round) {
    UNROLL for (int row = 0; row < kLanes / 2; ++row) {
      shuffled[2 * row] = Interleave<0>(square[row], square[row + kLanes / 2], kEachLane);
      shuffled[2 * row + 1] = Interleave<kLanes / 2>(square[row], square[row + kLanes / 2], kEachLane);
    }
    UNROLL for (int row = 0; row < kLanes; ++row) square[row] = shuffled[row];
  }
  UNROLL for (int row = 0; row < kLanes; ++row) Write(to + row * to_stride, square[row]);
}

INLINE void TransposeSquare(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  TransposeSquare([&](int row) INLINE_LAMBDA { return Load(from + row * from_stride); }, to, to_stride);
}

// Within two units in the last place, zero below -87, capped at exp(88), and NaN for NaN.
INLINE Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Floats capped = Min(Splat(88), x), shifted = capped * 1.44269504f + kRounder, twos = shifted - kRounder;
  const Floats rest = capped - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = Splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
  return Select(x < -87, Floats{}, series * Floats((Words(shifted) + 127) << 23));
}

// Calls `body` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
INLINE void WithConstant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// Memory aligned to a cache line that only grows. Kernels keep one for each use and thread, so steps allocate nothing.
template <class T>
class Scratch {
 public:
  T* Reserve(int64_t count) {
    const size_t needed = CeilDiv(count * sizeof(T), kLine);
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kLine) Line {
    char bytes[kLine];
  };
  std::vector<Line> lines_;
};

}  // namespace tomlm
