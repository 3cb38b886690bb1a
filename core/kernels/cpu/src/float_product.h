// The inner loops of a linear map: a few rows of inputs times a few panels of weights, summed in registers.
//
// A product has an `Input` type, which `Stage` fills from a row of floats, and a `Multiply`. Its largest tile,
// `kMostRows` by `kTilePanels`, fills the registers.
#pragma once

#include "bands.h"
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
  bool adds;  // Whether `out` holds the sums over earlier inputs.
};

// A tall band's results lie in many lines, far apart. Asked for now, they arrive before the sums are ready.
template <int kRows, int kPanels, class Input>
INLINE void PrefetchSums(const Tile<Input>& tile) {
  UNROLL for (int panel = 0; panel < kPanels; ++panel) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      __builtin_prefetch(tile.out + row * tile.out_stride + panel * tile.out_panel_stride, 1);
    }
  }
}

template <int kRows, int kPanels, class Input>
INLINE void WriteSums(const Tile<Input>& tile, const Floats (&sums)[kPanels][kRows][kParts]) {
  UNROLL for (int panel = 0; panel < kPanels; ++panel) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      float* out = tile.out + row * tile.out_stride + panel * tile.out_panel_stride;
      UNROLL for (int part = 0; part < kParts; ++part, out += kLanes) {
        Write(out, tile.adds ? Load(out) + sums[panel][row][part] : sums[panel][row][part]);
      }
    }
  }
}

// Unpacks weights to float32 and rounds nothing.
template <class Format>
struct FloatProduct {
  using Input = float;
  // Unpacking a scaled weight takes registers of its own.
  static constexpr int kMostRows = Format::kScaleBytes ? 4 : 6, kTilePanels = kRoomy ? 4 : 1;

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
    constexpr int kTogether = std::min(kPanels, kTilePanels);  // Panels that share each read of an input.
    Floats sums[kPanels][kRows][kParts] = {};
    const uint8_t *weights = tile.weights, *ahead = tile.ahead;
    const float* x[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) x[row] = tile.x + row * tile.x_stride;
    int64_t at = 0;
    for (int64_t block = 0; block < tile.blocks; ++block) {
      Floats scales[kPanels][kParts];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        UNROLL for (int part = 0; part < kParts; ++part) {
          scales[panel][part] = ScalesOf<Format>(weights + panel * tile.panel_stride, part);
        }
      }
      weights += kPanel * Format::kScaleBytes;
      ahead += kPanel * Format::kScaleBytes * tile.pace / kLine;
      for (int64_t line = 0; line < tile.lines; ++line, weights += kLine, ahead += tile.pace, at += Format::kFields) {
        UNROLL for (int first = 0; first < kPanels; first += kTogether) {
          UNROLL for (int i = 0; i < kTogether; ++i) Prefetch(ahead + (first + i) * tile.panel_stride);
          UNROLL for (int field = 0; field < Format::kFields; ++field) {
            asm volatile("" ::: "memory");  // Reading the words again is cheaper than spilling a sum to keep them.
            Floats unpacked[kTogether * kParts];
            UNROLL for (int i = 0; i < kTogether * kParts; ++i) {
              const int panel = first + i / kParts, part = i % kParts;
              const Words words = Read<Words>(weights + panel * tile.panel_stride + part * sizeof(Words));
              unpacked[i] = Format::Field(words, field) * scales[panel][part];
            }
            UNROLL for (int row = 0; row < kRows; ++row) {
              const Floats input = Splat(x[row][at + field]);
              UNROLL for (int i = 0; i < kTogether * kParts; ++i) {
                MultiplyAdd(sums[first + i / kParts][row][i % kParts], input, unpacked[i]);
              }
            }
          }
        }
      }
    }
    WriteSums(tile, sums);
  }
};

}  // namespace tomlm
