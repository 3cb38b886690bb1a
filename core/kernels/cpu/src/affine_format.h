// How to read a tiled affine matrix.
//
// As in formats.h, one lane is one of a panel's 16 outputs. A panel is a run of blocks. A block holds its factors and
// offset factors, then the scales and offsets of each of its groups, and then its units: the codes of 32 inputs.
//
// A unit is a line for each bit of a code. The bits are split into planes of 8, 4, 2 and 1, the lowest bits in the
// widest, so that no field crosses a byte. A unit is read in eight steps, each of which gives a lane four codes in its
// four bytes: of each eight inputs, one step takes the even ones and the next the odd ones.
#pragma once

#include "affine.h"
#include "formats.h"
#include "integer_dots.h"

namespace tomlm {

constexpr int kUnit = 32, kUnitSteps = 8;

// Which of a unit's inputs a byte of a step is for.
constexpr int InputOf(int step, int byte) { return step / 2 * 8 + 2 * byte + step % 2; }

template <int kCodeBits, bool kHasTable = false>
struct Codes {
  static constexpr int kBits = kCodeBits;
  static constexpr int kValueBits = kHasTable ? 8 : kBits;
  static constexpr bool kIsTable = kHasTable;

  // The unsigned values of one step. `unit` points at this vector's share of the unit's first line.
  static INLINE Words Step(const uint8_t* unit, int step, const uint8_t* table) {
    Words codes{};
    UNROLL for (int width = 8; width > 0; width /= 2) {
      if (!(kBits & width)) continue;
      const int lower = kBits & -2 * width;  // The bits of a code that the wider planes hold, and so their lines.
      const int shift = step * width % 8 - lower;
      const Words words = Read<Words>(unit + (lower + step * width / 8) * kLine);
      codes |= (shift < 0 ? words << -shift : words >> shift) & 0x01010101u * (((1 << width) - 1) << lower);
    }
    if constexpr (kHasTable) {
#ifdef TOMLM_INTEGER_DOTS
      return Words(LookUp(table, Shorts(codes)));
#else
      using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
      Bytes bytes = Bytes(codes);
      for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = table[bytes[i]];
      return Words(bytes);
#endif
    }
    return codes;
  }
};

template <class Body>
void WithCodes(const AffineMatrix& matrix, const Body& body) {
  switch (matrix.bits) {
    case 2: return body(Codes<2>{});
    case 3: return body(Codes<3>{});
    case 4: return matrix.table ? body(Codes<4, true>{}) : body(Codes<4>{});
    case 5: return body(Codes<5>{});
    case 6: return body(Codes<6>{});
    case 7: return body(Codes<7>{});
    default: return body(Codes<8>{});
  }
}

constexpr int BytesOf(Number number) {
  switch (number) {
    case Number::kAbsent: return 0;
    case Number::kFloat32: return 4;
    case Number::kFloat16:
    case Number::kBfloat16: return 2;
    default: return 1;
  }
}

// One vector of a panel's 16 numbers.
INLINE Floats LoadNumbers(Number number, const uint8_t* from, int part) {
  const int first = part * kLanes;
  if (number == Number::kFloat16) return LoadHalves(from + 2 * first);
  if (number == Number::kInt8) return ToFloats(Widen<int8_t>(from + first));
  if (number == Number::kBfloat16) return Load(reinterpret_cast<const Bfloat16*>(from) + first);
  if (number == Number::kE4m3) return Minifloat<8, 4>(Words(Widen<uint8_t>(from + first)) << 24);
  return Read<Floats>(from + 4 * first);
}

// A weight is `(value - zero) * scale + offset`.
struct Group {
  Floats zero, scale, offset;
};

// The sizes of a tiled matrix's pieces, and the walk through a block.
struct AffineLayout : AffineMatrix {
  int64_t panels, blocks, units;  // In one expert, one panel and one block.
  int64_t units_per_group;
  int64_t factor_bytes, scale_bytes;             // Of a panel's 16 numbers.
  int64_t first_group, group_bytes, first_unit;  // Within a block.
  int64_t block_bytes, panel_bytes;

  explicit AffineLayout(const AffineMatrix& matrix) : AffineMatrix(matrix) {
    panels = CeilDiv(outputs, kPanel);
    blocks = CeilDiv(inputs, block);
    units = block / kUnit;
    units_per_group = CeilDiv(group, kUnit);
    factor_bytes = kPanel * BytesOf(factors);
    scale_bytes = kPanel * BytesOf(scales);
    first_group = offsets == Number::kAbsent ? factor_bytes : 2 * factor_bytes;
    group_bytes = scale_bytes + kPanel * BytesOf(offsets);
    first_unit = first_group + block / group * group_bytes;
    block_bytes = first_unit + units * bits * kLine;
    panel_bytes = blocks * block_bytes;
  }

  // Calls `visit(unit, codes, groups)` for each unit of a block. `groups[part][half]` is for one vector of outputs and
  // half of the unit's inputs. Unless `kHalves` is 2, the halves are in one group, and only the first is given.
  template <int kHalves, class Visit>
  INLINE void ForEachUnit(const uint8_t* start, const Visit& visit) const {
    Floats scale_factors[kParts], offset_factors[kParts];
    UNROLL for (int part = 0; part < kParts; ++part) {
      scale_factors[part] = offset_factors[part] = Splat(1);
      if (factors == Number::kAbsent) continue;
      scale_factors[part] = LoadNumbers(factors, start, part);
      if (offsets != Number::kAbsent) offset_factors[part] = LoadNumbers(factors, start + factor_bytes, part);
    }
    const uint8_t *numbers = start + first_group, *codes = start + first_unit;
    for (int64_t unit = 0; unit < units;) {
      Group groups[kParts][kHalves];
      UNROLL for (int half = 0; half < kHalves; ++half, numbers += group_bytes) {
        UNROLL for (int part = 0; part < kParts; ++part) {
          Group& group = groups[part][half];
          group = {Splat(zero), LoadNumbers(scales, numbers, part) * scale_factors[part], Floats{}};
          if (offsets == Number::kZeroPoint) {
            group.zero = ToFloats(Widen<uint8_t>(numbers + scale_bytes + part * kLanes));
          } else if (offsets != Number::kAbsent) {
            group.offset = LoadNumbers(offsets, numbers + scale_bytes, part) * offset_factors[part];
          }
        }
      }
      for (const int64_t stop = unit + units_per_group; unit < stop; ++unit, codes += bits * kLine) {
        visit(unit, codes, groups);
      }
    }
  }
};

}  // namespace tomlm
