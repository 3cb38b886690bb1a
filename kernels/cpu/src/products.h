// The inner loops of a linear map: a few rows of inputs times a few panels of weights, summed in registers.
//
// A product has an `Input` type, which `Stage` fills from a row of floats, and a `Multiply` for up to `kMostRows` rows.
#pragma once

#include "formats.h"

namespace tomlm {

template <class Input>
struct Tile {
  const Input* x;
  int64_t x_stride;
  const uint8_t* weights;
  int64_t panel_stride;  // Bytes from one of the tile's panels to the next.
  const uint8_t* ahead;  // Where to prefetch from, moving by `pace` bytes for each line of weights read.
  int64_t pace;
  int64_t blocks, lines;
  float* out;
  int64_t out_stride, out_panel_stride;
};

template <int kRows, int kPanels, class Input>
INLINE void WriteSums(const Tile<Input>& tile, const Floats (&sums)[kPanels][kRows][kParts]) {
  UNROLL for (int panel = 0; panel < kPanels; ++panel) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      float* out = tile.out + row * tile.out_stride + panel * tile.out_panel_stride;
      UNROLL for (int part = 0; part < kParts; ++part) Write(out + part * kLanes, sums[panel][row][part]);
    }
  }
}

// Unpacks weights to float32 and rounds nothing.
template <class Format>
struct FloatProduct {
  using Input = float;
  // Unpacking a scaled weight takes registers of its own.
  static constexpr int kMostRows = Format::kScaleBytes ? 4 : 6;

  static int64_t StagedLength(const Layout& layout) { return layout.blocks * layout.span; }

  static void Stage(const Matrix& matrix, const Layout& layout, const float* x, float* staged) {
    const int64_t run = layout.span == matrix.group ? StagedLength(layout) : matrix.group;
    const int64_t room = std::max(run, layout.span);
    for (int64_t start = 0; start < matrix.inputs; start += run, staged += room) {
      std::fill(std::copy(x + start, x + std::min(start + run, matrix.inputs), staged), staged + room, 0.0f);
    }
  }

  template <int kRows, int kPanels>
  static NOINLINE void Multiply(const Tile<float> tile) {
    Floats sums[kPanels][kRows][kParts] = {};
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    const float* x[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) x[row] = tile.x + row * tile.x_stride;
    int64_t at = 0;
    for (int64_t block = 0; block < tile.blocks; ++block) {
      Floats scales[kPanels][kParts];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        UNROLL for (int part = 0; part < kParts; ++part) {
          scales[panel][part] = Format::Scales(weights + panel * tile.panel_stride + part * kLanes * Format::kScaleBytes);
        }
      }
      weights += kPanel * Format::kScaleBytes;
      ahead += kPanel * Format::kScaleBytes * tile.pace / kLine;
      for (int64_t line = 0; line < tile.lines; ++line, weights += kLine, ahead += tile.pace, at += Format::kFields) {
        UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          __builtin_prefetch(ahead + panel * tile.panel_stride);
          UNROLL for (int field = 0; field < Format::kFields; ++field) {
            asm volatile("" ::: "memory");  // Reading the words again is cheaper than spilling a sum to keep them.
            Floats unpacked[kParts];
            UNROLL for (int part = 0; part < kParts; ++part) {
              const Words words = Read<Words>(weights + panel * tile.panel_stride + part * sizeof(Words));
              unpacked[part] = Format::Field(words, field) * scales[panel][part];
            }
            UNROLL for (int row = 0; row < kRows; ++row) {
              const Floats input = Splat(x[row][at + field]);
              UNROLL for (int part = 0; part < kParts; ++part) MultiplyAdd(sums[panel][row][part], input, unpacked[part]);
            }
          }
        }
      }
    }
    WriteSums(tile, sums);
  }
};

#ifdef __AVX2__

// Rounds each group of inputs to 16-bit integers under one scale. An instruction then multiplies twice as many weights
// as in float32, and the inputs keep 7 more bits than bfloat16 or int8 would leave them.
template <class Format>
struct IntegerProduct {
  static constexpr int kGroup = 32, kMostRows = 4;
  static constexpr int kPairs = Format::kFields / 2, kLines = kGroup / Format::kFields;
  static constexpr bool kIsInt8 = std::is_same_v<Format, Int8Format>, kIsFp4 = std::is_same_v<Format, Fp4Format>;
  static constexpr int kBias = kIsInt8 ? 0 : kIsFp4 ? 12 : 8;  // What `Pair` adds to each weight.

  struct Input {
    int32_t pairs[kLines][kPairs];  // Inputs `j` and `j + kPairs` of each word, side by side.
    int32_t start;                  // Cancels the bias.
    float scale;
  };

  // Fields `j` and `j + kPairs` of each word, as 16-bit integers.
  static INLINE __m256i Pair(__m256i words, int j) {
    if (kIsInt8) return _mm256_srai_epi16(j == 0 ? _mm256_slli_epi16(words, 8) : words, 8);
    const __m256i codes = j == 3 ? _mm256_srli_epi16(words, 12) : _mm256_srli_epi16(words, 4 * j) & _mm256_set1_epi16(15);
    if (!kIsFp4) return codes;
    const __m128i values = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
    return _mm256_shuffle_epi8(_mm256_set_m128i(values, values), codes) & _mm256_set1_epi16(255);
  }

  static int64_t StagedLength(const Layout& layout) { return layout.blocks; }

  static void Stage(const Matrix& matrix, const Layout&, const float* x, Input* staged) {
    int64_t start = 0;
    for (; start + kGroup <= matrix.inputs; start += kGroup) StageGroup(x + start, *staged++);
    if (start == matrix.inputs) return;
    float last[kGroup] = {};
    std::copy(x + start, x + matrix.inputs, last);
    StageGroup(last, *staged);
  }

  static INLINE void StageGroup(const float* x, Input& staged) {
    __m256i top = {};  // Compared as integers, a NaN is the largest, and so reaches the scale.
    UNROLL for (int i = 0; i < kGroup; i += 8) top = _mm256_max_epi32(top, __m256i(Read<Ints>(x + i) & 0x7fffffff));
    top = Across(top, [](__m256i a, __m256i b) { return _mm256_max_epi32(a, b); });
    const float peak = std::max(Floats(top)[0], 1e-30f), inverse = 32767 / peak;
    const __m128i order = kPairs == 2 ? _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15)
                                      : _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    __m256i sum = {};
    UNROLL for (int i = 0; i < kGroup; i += 16) {
      const __m256i low = _mm256_cvtps_epi32(Load(x + i) * inverse), high = _mm256_cvtps_epi32(Load(x + i + 8) * inverse);
      const __m256i codes = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0b11011000);
      Write(&staged.pairs[i / Format::kFields], _mm256_shuffle_epi8(codes, _mm256_set_m128i(order, order)));
      sum = _mm256_add_epi32(sum, _mm256_madd_epi16(codes, _mm256_set1_epi16(-kBias)));
    }
    staged.start = Ints(Across(sum, [](__m256i a, __m256i b) { return _mm256_add_epi32(a, b); }))[0];
    staged.scale = peak * (1.0f / 32767);
  }

  template <class Combine>
  static INLINE __m256i Across(__m256i lanes, const Combine& combine) {
    lanes = combine(lanes, _mm256_permute2x128_si256(lanes, lanes, 1));
    lanes = combine(lanes, _mm256_shuffle_epi32(lanes, 0b01001110));
    return combine(lanes, _mm256_shuffle_epi32(lanes, 0b10110001));
  }

  template <int kRows, int kPanels>
  static NOINLINE void Multiply(const Tile<Input> tile) {
    constexpr int kScalesBytes = kPanel * Format::kScaleBytes, kBlockBytes = kScalesBytes + kLines * kLine;
    Floats sums[kPanels][kRows][kParts] = {};
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    for (const Input* x = tile.x; x < tile.x + tile.blocks; ++x) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const uint8_t* block = weights + panel * tile.panel_stride;
        Ints dots[kRows][kParts];
        UNROLL for (int row = 0; row < kRows; ++row) {
          UNROLL for (int part = 0; part < kParts; ++part) dots[row][part] = Ints{} + (kBias ? x[row * tile.x_stride].start : 0);
        }
        __builtin_prefetch(ahead + panel * tile.panel_stride + kLines * tile.pace);
        UNROLL for (int line = 0; line < kLines; ++line) {
          __builtin_prefetch(ahead + panel * tile.panel_stride + line * tile.pace);
          UNROLL for (int j = 0; j < kPairs; ++j) {
            __m256i pairs[kParts];
            UNROLL for (int part = 0; part < kParts; ++part) {
              pairs[part] = Pair(Read<__m256i>(block + kScalesBytes + line * kLine + part * sizeof(Words)), j);
            }
            UNROLL for (int row = 0; row < kRows; ++row) {
              const __m256i inputs = _mm256_set1_epi32(x[row * tile.x_stride].pairs[line][j]);
              UNROLL for (int part = 0; part < kParts; ++part) {
                dots[row][part] += Ints(_mm256_madd_epi16(pairs[part], inputs));
                asm("" : "+x"(dots[row][part]));  // Or GCC regroups the additions, and spills every product.
              }
            }
          }
        }
        UNROLL for (int part = 0; part < kParts; ++part) {
          const Floats scales = Format::Scales(block + part * kLanes * Format::kScaleBytes);
          UNROLL for (int row = 0; row < kRows; ++row) {
            sums[panel][row][part] += ToFloats(dots[row][part]) * (scales * x[row * tile.x_stride].scale);
          }
        }
      }
      weights += kBlockBytes;
      ahead += kBlockBytes * tile.pace / kLine;
    }
    WriteSums(tile, sums);
  }
};

#endif  // __AVX2__

}  // namespace tomlm
