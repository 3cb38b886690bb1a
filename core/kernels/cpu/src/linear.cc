// Cuts a dense or grouped linear map into tasks for the workers, and each task into tiles for a product.
#include "bands.h"
#include "bfloat16_product.h"
#include "float_product.h"
#include "integer_product.h"
#include "workers.h"

namespace tomlm {
namespace {

// Writes a panel as if it were float32, with a line for each staged input.
template <class Format>
void Unpack(const Layout& layout, const uint8_t* weights, float* to) {
  for (int64_t block = 0; block < layout.blocks; ++block) {
    Floats scales[kParts];
    for (int part = 0; part < kParts; ++part) scales[part] = ScalesOf<Format>(weights, part);
    weights += kPanel * Format::kScaleBytes;
    for (int64_t line = 0; line < layout.lines; ++line, weights += kLine) {
      __builtin_prefetch(weights + kPrefetchBytes);
      UNROLL for (int field = 0; field < Format::kFields; ++field) {
        UNROLL for (int part = 0; part < kParts; ++part, to += kLanes) {
          Write(to, Format::Field(Read<Words>(weights + part * sizeof(Words)), field) * scales[part]);
        }
      }
    }
  }
}

// All of a band's rows times some panels. Meanwhile the panel after each is fetched. A lone panel may have a `width` of
// fewer real outputs.
template <class Product, int kPanels>
void MultiplyBand(Tile<typename Product::Input> tile, int64_t rows, int64_t width, int64_t panel_bytes) {
  const int64_t tiles = CeilDiv(rows, Product::kMostRows), out_stride = tile.out_stride;
  float* out = tile.out;
  float partial[Product::kMostRows][kPanel];
  if (width < kPanel) tile.out_stride = kPanel;
  if (tiles > 1) tile.pace = CeilDiv(kLine, tiles);
  for (int64_t index = 0; index < tiles; ++index) {
    const int64_t count = CeilDiv(rows, tiles - index);
    if (tiles > 1) tile.ahead = tile.weights + panel_bytes + panel_bytes * index / tiles;
    tile.out = width < kPanel ? partial[0] : out;
    WithConstant<Product::kMostRows>(count, [&](auto height) { Product::template Multiply<height, kPanels>(tile); });
    for (int64_t row = 0; width < kPanel && row < count; ++row) {
      std::copy_n(partial[row], width, out + row * out_stride);
    }
    tile.x += count * tile.x_stride;
    out += count * out_stride;
    rows -= count;
  }
}

// Weights that are unpacked to floats for several tiles are unpacked once.
template <class Product, class Format, int kPanels>
void MultiplyPanels(Tile<typename Product::Input> tile, const Layout& layout, int64_t rows, int64_t width) {
  if constexpr (std::is_same_v<typename Product::Input, float> && Format::kScaleBytes > 0) {
    if (rows > Product::kMostRows) {
      const int64_t lines = Product::StagedLength(layout);
      static thread_local Scratch<float> unpacking;
      float* unpacked = unpacking.Reserve(kPanels * lines * kPanel);
      for (int panel = 0; panel < kPanels; ++panel) {
        Unpack<Format>(layout, tile.weights + panel * tile.panel_stride, unpacked + panel * lines * kPanel);
      }
      tile.ahead = tile.weights = reinterpret_cast<uint8_t*>(unpacked);
      tile.panel_stride = lines * kLine;
      tile.blocks = 1;
      tile.lines = lines;
      return MultiplyBand<FloatProduct<Float32Format>, kPanels>(tile, rows, width, 0);
    }
  }
  MultiplyBand<Product, kPanels>(tile, rows, width, layout.panel_bytes);
}

template <class Product, class Format>
void Run(const Matrix& matrix, const float* x, int64_t rows, const int32_t* sizes, float* out) {
  using Input = typename Product::Input;
  const Layout layout = Layout::Of<Format>(matrix);
  // Rows an odd number of lines apart don't crowd into the same sets of the cache.
  const int64_t length = Product::StagedLength(layout);
  const int64_t stride = sizeof(Input) * kPanel == kLine ? (CeilDiv(length, kPanel) | 1) * kPanel : length;

  const std::vector<Band> bands = CutIntoBands(sizes, matrix.experts, rows, stride * sizeof(Input));
  const int64_t live = RowsIn(bands);
  std::fill(out + live * matrix.outputs, out + rows * matrix.outputs, 0.0f);

  static thread_local Scratch<Input> staging;
  Input* const staged = staging.Reserve(live * stride);
  ParallelFor(CeilDiv(live, 8), [&](int64_t task) {
    for (int64_t row = task * 8; row < std::min(task * 8 + 8, live); ++row) {
      Product::Stage(matrix, layout, x + row * matrix.inputs, staged + row * stride);
    }
  });

  const int64_t columns = CeilDiv(layout.panels, kStreams);
  ParallelFor(bands.size() * columns, [&](int64_t task) {
    const Band& band = bands[task / columns];
    const auto tile_at = [&](int64_t panel, int streams) {
      const uint8_t* weights = matrix.data + (band.expert * layout.panels + panel) * layout.panel_bytes;
      return Tile<Input>{staged + band.first * stride, stride, weights, columns * layout.panel_bytes,
                         weights + kPrefetchBytes / streams, kLine, layout.blocks, layout.lines,
                         out + band.first * matrix.outputs + panel * kPanel, matrix.outputs, columns * kPanel};
    };
    int64_t panel = task % columns;
    const auto are_whole = [&](int count) { return (panel + (count - 1) * columns + 1) * kPanel <= matrix.outputs; };
    if (band.rows == 1 && are_whole(kStreams)) return Product::template Multiply<1, kStreams>(tile_at(panel, kStreams));
    for (; !kRoomy && band.rows <= 3 && are_whole(2); panel += 2 * columns) {
      WithConstant<3>(band.rows, [&](auto constant) { Product::template Multiply<constant, 2>(tile_at(panel, 2)); });
    }
    constexpr int kWide = Product::kTilePanels;
    for (; kWide > 1 && are_whole(kWide); panel += kWide * columns) {
      MultiplyPanels<Product, Format, kWide>(tile_at(panel, kWide), layout, band.rows, kPanel);
    }
    for (; panel < layout.panels; panel += columns) {
      const int64_t width = std::min<int64_t>(kPanel, matrix.outputs - panel * kPanel);
      MultiplyPanels<Product, Format, 1>(tile_at(panel, 1), layout, band.rows, width);
    }
  });
}

}  // namespace

int64_t TiledBytes(const Matrix& matrix) {
  const Layout layout = WithFormat(matrix.encoding, [&](auto format) { return Layout::Of<decltype(format)>(matrix); });
  return matrix.experts * layout.panels * layout.panel_bytes;
}

void Linear(const Matrix& matrix, const float* x, int64_t rows, const int32_t* sizes, [[maybe_unused]] bool exact,
            float* out) {
  WithFormat(matrix.encoding, [&](auto format) {
    using Format = decltype(format);
#ifdef TOMLM_INTEGER_DOTS
    if constexpr (Format::kScaleBytes > 0 && !std::is_same_v<Format, Fp8Format>) {
      if (!exact && matrix.group == kIntegerGroup) {
        return Run<IntegerProduct<Format>, Format>(matrix, x, rows, sizes, out);
      }
    }
#endif
#ifdef TOMLM_BFLOAT16_DOTS
    if constexpr (std::is_same_v<Format, Bfloat16Format>) {
      if (!exact) return Run<Bfloat16Product, Format>(matrix, x, rows, sizes, out);
    }
#endif
    Run<FloatProduct<Format>, Format>(matrix, x, rows, sizes, out);
  });
}

void Embed(const Matrix& matrix, const int32_t* ids, int64_t rows, float* out) {
  WithFormat(matrix.encoding, [&](auto format) {
    const Layout layout = Layout::Of<decltype(format)>(matrix);
    ParallelFor(rows, [&](int64_t row) {
      static thread_local Scratch<float> unpacking;
      float* unpacked = unpacking.Reserve(layout.blocks * layout.span * kPanel);
      const int64_t id = std::clamp<int64_t>(ids[row], 0, matrix.outputs - 1);
      Unpack<decltype(format)>(layout, matrix.data + id / kPanel * layout.panel_bytes, unpacked);
      for (int64_t start = 0; start < matrix.inputs; start += matrix.group, unpacked += layout.span * kPanel) {
        for (int64_t i = 0; i < std::min(matrix.group, matrix.inputs - start); ++i) {
          out[row * matrix.inputs + start + i] = unpacked[i * kPanel + id % kPanel];
        }
      }
    });
  });
}

}  // namespace tomlm
