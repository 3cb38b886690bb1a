// How to read each encoding of a tiled matrix.
//
// A row is cut into 32-bit words of `kFields` weights each. A cache line holds the same word of a panel's 16 rows, so
// one lane is one output and no sum ever crosses lanes. A panel is a run of blocks, one for each group of inputs: 16
// scales, and then the group's lines.
#pragma once

#include "simd.h"

namespace tomlm {

struct Unscaled {
  static constexpr int kScaleBytes = 0;
  static INLINE Floats Scales(const uint8_t*) { return Splat(1); }
};

struct Float32Format : Unscaled {
  static constexpr int kFields = 1;
  static INLINE Floats Field(Words word, int) { return Floats(word); }
};

struct Bfloat16Format : Unscaled {
  static constexpr int kFields = 2;
  // Volatile, so that it is fetched when needed: the largest tile has no register to keep it in.
  static inline const volatile Words kHigh = Words{} + 0xffff0000;
  static INLINE Floats Field(Words word, int field) { return Floats(field == 0 ? word << 16 : word & kHigh); }
};

struct Int8Format {
  static constexpr int kFields = 4, kScaleBytes = 2;
  static INLINE Floats Scales(const uint8_t* from) { return LoadHalves(from); }
  static INLINE Floats Field(Words word, int field) { return ToFloats(Ints(word << (24 - 8 * field)) >> 24); }
};

struct Int4Format {
  static constexpr int kFields = 8, kScaleBytes = 2;
  static INLINE Floats Scales(const uint8_t* from) { return LoadHalves(from); }
  static INLINE Floats Field(Words word, int field) { return ToFloats(Ints(word >> 4 * field & 15) - 8); }
};

// A small float of kBits bits in the top of each word. Read as a normal number, a subnormal `v` comes out as
// (v + smallest) / 2, and so the lesser of the reading and (2 * reading - smallest) is right for both kinds.
template <int kBits, int kExponentBits>
INLINE Floats Minifloat(Words top) {
  constexpr uint32_t kBias = (1 << (kExponentBits - 1)) - 1, kMask = ((1u << (kBits - 1)) - 1) << (32 - kBits);
  constexpr float kSmallest = 2.0f / (1 << kBias);
  const Floats reading = Floats(((top & kMask) >> (8 - kExponentBits)) + ((127 - kBias) << 23));
  return Floats(Words(Min(reading, reading * 2 - kSmallest)) | (top & 0x80000000));
}

struct Fp8Format {
  static constexpr int kFields = 4, kScaleBytes = 4;
  static INLINE Floats Scales(const uint8_t* from) { return Read<Floats>(from); }
  static INLINE Floats Field(Words word, int field) { return Minifloat<8, 4>(word << (24 - 8 * field)); }
};

// Fields are doubled and scales halved, which makes every field an integer.
struct Fp4Format {
  static constexpr int kFields = 8, kScaleBytes = 1;
  static INLINE Floats Scales(const uint8_t* from) { return Floats(Widen<uint8_t>(from) << 23) * 0.5f; }
  static INLINE Floats Field(Words word, int field) { return Minifloat<4, 2>(word << (28 - 4 * field)) * 2; }
};

template <class Format>
INLINE Floats ScalesOf(const uint8_t* block, int part) {
  return Format::Scales(block + part * kLanes * Format::kScaleBytes);
}

template <class Body>
auto WithFormat(Encoding encoding, const Body& body) {
  switch (encoding) {
    case Encoding::kBfloat16: return body(Bfloat16Format{});
    case Encoding::kInt8: return body(Int8Format{});
    case Encoding::kInt4: return body(Int4Format{});
    case Encoding::kFp8: return body(Fp8Format{});
    case Encoding::kFp4: return body(Fp4Format{});
    default: return body(Float32Format{});
  }
}

struct Layout {
  int64_t panels;       // In one expert.
  int64_t blocks;       // In one panel.
  int64_t lines;        // In one block.
  int64_t span;         // Inputs that a block has room for: its group, and zeros up to a whole word.
  int64_t panel_bytes;

  template <class Format>
  static Layout Of(const Matrix& matrix) {
    const int64_t blocks = CeilDiv(matrix.inputs, matrix.group), lines = CeilDiv(matrix.group, Format::kFields);
    const int64_t block_bytes = kPanel * Format::kScaleBytes + lines * kLine;
    return {CeilDiv(matrix.outputs, kPanel), blocks, lines, lines * Format::kFields, blocks * block_bytes};
  }
};

}  // namespace tomlm
