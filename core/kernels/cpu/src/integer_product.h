// A product in integers. Each group of inputs is rounded under one scale, and then an instruction multiplies four
// times as many weights as in float32.
//
// Most of the harm of rounding to 8 bits comes from the outliers: about one input in two hundred, far larger than the
// rest. They are taken out of their groups and multiplied in float32.
#pragma once

#include <utility>

#include "float_product.h"
#include "integer_dots.h"

#ifdef TOMLM_INTEGER_DOTS

namespace tomlm {

constexpr int kIntegerGroup = 32;

INLINE float MeanSquare(const float* x, int64_t count) {
  Floats squares[2] = {};
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    UNROLL for (int i = 0; i < 2; ++i) squares[i] += Load(x + at + i * kLanes) * Load(x + at + i * kLanes);
  }
  float total = SumOf(squares[0] + squares[1]);
  for (; at < count; ++at) total += x[at] * x[at];
  return total / count;
}

// How a format meets inputs of 8 bits. `Weights` gives those of one step, each raised by `kBias`.
template <class Format>
struct Arithmetic;

template <>
struct Arithmetic<Int8Format> : WideByteDots<4> {
  static constexpr int kBias = kSignedWeights ? 0 : 128;
  static INLINE Shorts Weights(Words words, int) { return Shorts(words ^ 0x01010101u * kBias); }
};

template <>
struct Arithmetic<Fp4Format> : WideByteDots<8> {
  static constexpr int kBias = 12;
  static constexpr uint8_t kValues[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
  static INLINE Shorts Weights(Words words, int step) {
    return LookUp(kValues, Shorts(words >> 4 * step & 0x0f0f0f0f));
  }
};

template <>
struct Arithmetic<Int4Format> : ByteDots<8> {
  static constexpr int kBias = 8;
  static INLINE Shorts Weights(Words words, int step) { return Shorts(words >> 4 * step & 0x0f0f0f0f); }
};

template <class Format>
struct IntegerProduct {
  using Math = Arithmetic<Format>;
  static constexpr int kMostRows = kRoomy ? 6 : 4, kTilePanels = kRoomy ? 2 : 1;
  static constexpr int kLines = kIntegerGroup / Format::kFields, kSteps = kLines * Math::kSteps;
  static constexpr int kScaleBytes = kPanel * Format::kScaleBytes, kBlockBytes = kScaleBytes + kLines * kLine;

  struct Input {
    int32_t words[kSteps];
    int32_t offset;  // Cancels the bias.
    float scale;
  };

  // An input that was taken out of its group.
  struct Outlier {
    uint32_t index;
    float value;
  };

  static constexpr uint32_t kNoMore = -1;

  // An outlier would coarsen its whole group. That matters if the weights are as fine as the inputs.
  static constexpr bool kKeepsOutliers = !std::is_same_v<Format, Int4Format>;
  // An outlier's square is more than this many times the row's mean square, so at most one input in so many is one.
  static constexpr int kRarity = 25;

  // A staged row is its groups, and then any outliers, up to the index `kNoMore`.
  static int64_t StagedLength(const Layout& layout) {
    return layout.blocks + (kKeepsOutliers ? CeilDiv((MostOutliers(layout) + 1) * sizeof(Outlier), sizeof(Input)) : 0);
  }
  static int64_t MostOutliers(const Layout& layout) { return layout.blocks * kIntegerGroup / kRarity; }

  static void Stage(const Matrix& matrix, const Layout& layout, const float* x, Input* staged) {
    const float limit = kKeepsOutliers ? kRarity * MeanSquare(x, matrix.inputs) : 0;
    Outlier *outlier = reinterpret_cast<Outlier*>(staged + layout.blocks), *const last = outlier + MostOutliers(layout);
    for (int64_t block = 0; block < layout.blocks; ++block, x += kIntegerGroup) {
      Prefetch(x + matrix.inputs, kIntegerGroup * sizeof(float));  // What is staged next.
      const int64_t count = matrix.inputs - block * kIntegerGroup;
      if (count >= kIntegerGroup && !(kKeepsOutliers && SquaresOver(limit, x))) {
        StageGroup(x, staged[block]);
        continue;
      }
      float rest[kIntegerGroup] = {};
      count >= kIntegerGroup ? std::copy_n(x, kIntegerGroup, rest) : std::copy_n(x, count, rest);
      uint32_t large = kKeepsOutliers ? SquaresOver(limit, rest) : 0;
      for (; large && outlier < last; large &= large - 1) {
        const int at = __builtin_ctz(large);
        *outlier++ = {uint32_t(block * kIntegerGroup + at), std::exchange(rest[at], 0.0f)};
      }
      StageGroup(rest, staged[block]);
    }
    if (kKeepsOutliers) outlier->index = kNoMore;
  }

  // A bit for each input of a group.
  static INLINE uint32_t SquaresOver(float limit, const float* x) {
    uint32_t bits = 0;
    UNROLL for (int at = 0; at < kIntegerGroup; at += kLanes) {
      bits |= LanesAbove(Load(x + at) * Load(x + at), Splat(limit)) << at;
    }
    return bits;
  }

  static INLINE void StageGroup(const float* x, Input& staged) {
    Rounded codes;
    staged.scale = Math::Round(x, codes);
    Math::Pack(codes, staged.words);
    staged.offset = 0u - Math::kBias * static_cast<uint32_t>(SumOf(codes, 0, kIntegerGroup));
  }

  // One vector of a block's outputs, as the instructions take it.
  struct Unpacked {
    Floats scales;
    Shorts steps[kSteps];
  };

  // Two sources of the same block of neighbouring panels: the matrix, and what `Unpack` made of it.
  struct StoredBlocks {
    const uint8_t* first;
    int64_t apart;

    INLINE const uint8_t* BlockOf(int vector) const { return first + vector / kParts * apart; }
    INLINE Floats Scales(int vector) const { return ScalesOf<Format>(BlockOf(vector), vector % kParts); }
    INLINE Shorts Step(int step, int vector) const {
      const uint8_t* line = BlockOf(vector) + kScaleBytes + step / Math::kSteps * kLine;
      return Math::Weights(Read<Words>(line + vector % kParts * sizeof(Words)), step % Math::kSteps);
    }
  };
  struct UnpackedBlocks {
    const Unpacked* vectors;

    INLINE Floats Scales(int vector) const { return vectors[vector].scales; }
    INLINE Shorts Step(int step, int vector) const { return vectors[vector].steps[step]; }
  };

  // Writes each block of a tile's panels in turn.
  template <int kPanels>
  static void Unpack(const Tile<Input>& tile, Unpacked* to) {
    for (int64_t block = 0; block < tile.blocks; ++block) {
      const StoredBlocks stored = {tile.weights + block * kBlockBytes, tile.panel_stride};
      UNROLL for (int vector = 0; vector < kPanels * kParts; ++vector, ++to) {
        to->scales = stored.Scales(vector);
        UNROLL for (int step = 0; step < kSteps; ++step) to->steps[step] = stored.Step(step, vector);
      }
    }
  }

  // Given what `Unpack` wrote, it reads the stored weights only for outliers. The sums are the same.
  template <int kRows, int kPanels, bool kUnpacked = false>
  static NOINLINE void Multiply(const Tile<Input> tile, const Unpacked* unpacked = nullptr) {
    constexpr int kTogether = std::min(kPanels, kTilePanels);
    const int64_t apart = tile.panel_stride, pace = kRows == 1 ? kBlockBytes : kBlockBytes * tile.pace / kLine;
    Floats sums[kPanels][kRows][kParts] = {};
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    const Input* x[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) x[row] = tile.x + row * tile.x_stride;
    if constexpr (kUnpacked) PrefetchSums<kRows, kPanels>(tile);
    for (int64_t block = 0; block < tile.blocks; ++block) {
      UNROLL for (int first = 0; first < kPanels; first += kTogether) {
        UNROLL for (int panel = first; panel < first + kTogether; ++panel) {
          Prefetch(ahead + panel * apart, kUnpacked ? kLine : pace);
        }
        if constexpr (kUnpacked) {
          AddBlocks<kTogether>(sums + first, x, UnpackedBlocks{unpacked + (block * kPanels + first) * kParts});
        } else {
          AddBlocks<kTogether>(sums + first, x, StoredBlocks{weights + first * apart, apart});
        }
      }
      UNROLL for (const Input*& row : x) asm("" : "+r"(++row));  // Or GCC keeps an address for every step of every row.
      weights += kBlockBytes;
      ahead += pace;
    }
    if constexpr (kKeepsOutliers) AddOutliers(sums, x, tile);
    WriteSums(tile, sums);
  }

  // Each of `ends` points just past a row's groups.
  template <int kRows, int kPanels>
  static INLINE void AddOutliers(Floats (&sums)[kPanels][kRows][kParts], const Input* const (&ends)[kRows],
                                 const Tile<Input>& tile) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      for (auto* outlier = reinterpret_cast<const Outlier*>(ends[row]); outlier->index != kNoMore; ++outlier) {
        const uint32_t group = outlier->index / kIntegerGroup, at = outlier->index % kIntegerGroup;
        UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          const uint8_t* block = tile.weights + panel * tile.panel_stride + group * kBlockBytes;
          const uint8_t* line = block + kScaleBytes + at / Format::kFields * kLine;
          UNROLL for (int part = 0; part < kParts; ++part) {
            const Floats weights = Format::Field(Read<Words>(line + part * sizeof(Words)), at % Format::kFields);
            MultiplyAdd(sums[panel][row][part], weights, ScalesOf<Format>(block, part) * outlier->value);
          }
        }
      }
    }
  }

  // One block of each of `kPanels` neighbours among a tile's panels. They share each read of an input.
  template <int kPanels, int kRows, class Source>
  static INLINE void AddBlocks(Floats (*sums)[kRows][kParts], const Input* const (&x)[kRows], const Source& source) {
    Ints dots[kRows][kPanels * kParts];
    SumSteps<Math, kSteps>(dots, x, 0, [&](int step, int vector) INLINE_LAMBDA { return source.Step(step, vector); });
    UNROLL for (int vector = 0; vector < kPanels * kParts; ++vector) {
      const int panel = vector / kParts, part = vector % kParts;
      const Floats scales = source.Scales(vector);
      UNROLL for (int row = 0; row < kRows; ++row) {
        MultiplyAdd(sums[panel][row][part], ToFloats(dots[row][vector]), scales * x[row]->scale);
      }
    }
  }
};

}  // namespace tomlm

#endif  // TOMLM_INTEGER_DOTS
