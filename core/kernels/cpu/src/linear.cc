// Cuts a dense or grouped linear map into tasks for the workers, and each task into tiles for a product.
#include "bands.h"
#include "bfloat16_product.h"
#include "float_product.h"
#include "integer_product.h"

namespace tomlm {
namespace {

// Long rows are multiplied this many inputs at a time, so that a tile's weights stay in the cache beside a tall band.
constexpr int64_t kSlabInputs = 2048, kSlabPanels = 4;
// From this many tiles on, it pays to unpack integers once, and a line a block is enough to prefetch the next panel.
constexpr int64_t kTallTiles = 8;

// Writes a panel as if it were float32, with a line for each staged input.
template <class Format>
void Unpack(const Layout& layout, const uint8_t* weights, float* to) {
  for (int64_t block = 0; block < layout.blocks; ++block) {
    Floats scales[kParts];
    for (int part = 0; part < kParts; ++part) scales[part] = ScalesOf<Format>(weights, part);
    weights += kPanel * Format::kScaleBytes;
    for (int64_t line = 0; line < layout.lines; ++line, weights += kLine) {
      Prefetch(weights + kPrefetchBytes);
      UNROLL for (int field = 0; field < Format::kFields; ++field) {
        UNROLL for (int part = 0; part < kParts; ++part, to += kLanes) {
          Write(to, Format::Field(Read<Words>(weights + part * sizeof(Words)), field) * scales[part]);
        }
      }
    }
  }
}

// All of a band's rows times some panels. Meanwhile the `bytes` that lie `next` bytes after each panel are fetched.
template <class Product, int kPanels>
void MultiplyBand(Tile<typename Product::Input> tile, int64_t rows, int64_t next, int64_t bytes) {
  const int64_t tiles = CeilDiv(rows, Product::kMostRows);
  if (tiles > 1) tile.pace = CeilDiv(kLine, tiles);
  for (int64_t index = 0; index < tiles; ++index) {
    const int64_t count = CeilDiv(rows, tiles - index);
    if (tiles > 1) tile.ahead = tile.weights + next + bytes * index / tiles;
    WithConstant<Product::kMostRows>(count, [&](auto height) { Product::template Multiply<height, kPanels>(tile); });
    tile.x += count * tile.x_stride;
    tile.out += count * tile.out_stride;
    rows -= count;
  }
}

// The same for a tall band of integers, whose whole tiles share the work of unpacking.
template <class Product, int kPanels>
void MultiplyTallBand(Tile<typename Product::Input> tile, int64_t rows, int64_t next, int64_t bytes) {
  constexpr int kRows = Product::kMostRows;
  static thread_local Scratch<typename Product::Unpacked> unpacking;
  auto* const unpacked = unpacking.Reserve(tile.blocks * kPanels * kParts);
  Product::template Unpack<kPanels>(tile, unpacked);
  const int64_t tiles = rows / kRows;
  tile.pace = CeilDiv(kLine, tiles);
  for (int64_t index = 0; index < tiles; ++index) {
    tile.ahead = tile.weights + next + bytes * index / tiles;
    Product::template Multiply<kRows, kPanels, true>(tile, unpacked);
    tile.x += kRows * tile.x_stride;
    tile.out += kRows * tile.out_stride;
  }
  MultiplyBand<Product, kPanels>(tile, rows % kRows, 0, 0);
}

// Weights that are unpacked for several tiles are unpacked once.
template <class Product, class Format, int kPanels>
void MultiplyPanels(Tile<typename Product::Input> tile, const Layout& layout, int64_t rows, int64_t next) {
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
      return MultiplyBand<FloatProduct<Float32Format>, kPanels>(tile, rows, 0, 0);
    }
  } else if constexpr (Format::kScaleBytes > 0) {
    if (rows >= kTallTiles * Product::kMostRows) {
      return MultiplyTallBand<Product, kPanels>(tile, rows, next, layout.panel_bytes);
    }
  }
  MultiplyBand<Product, kPanels>(tile, rows, next, layout.panel_bytes);
}

// A band's rows times one panel of each of the first `streams` streams, in tiles as wide as those rows allow.
template <class Product, class Format>
void MultiplyStreams(Tile<typename Product::Input> tile, const Layout& layout, int64_t rows, int streams,
                     int64_t next) {
  const auto each_run_of = [&](int count, const auto& multiply) {
    for (; streams >= count; streams -= count) {
      tile.ahead = tile.weights + kPrefetchBytes / count;
      multiply();
      tile.weights += count * tile.panel_stride;
      tile.out += count * tile.out_panel_stride;
    }
  };
  if (rows == 1) each_run_of(kStreams, [&] { Product::template Multiply<1, kStreams>(tile); });
  if constexpr (!kRoomy) {
    const auto pair = [&](auto height) { Product::template Multiply<height, 2>(tile); };
    if (rows <= 3) each_run_of(2, [&] { WithConstant<3>(rows, pair); });
  }
  constexpr int kWide = Product::kTilePanels;
  each_run_of(kWide, [&] { MultiplyPanels<Product, Format, kWide>(tile, layout, rows, next); });
  each_run_of(1, [&] { MultiplyPanels<Product, Format, 1>(tile, layout, rows, next); });
}

// A run of a matrix's inputs, which is staged and multiplied as if it were a matrix of its own.
struct Slab {
  Matrix matrix;
  Layout layout;
  int64_t first_input, first_byte, first_staged;  // Within a row, a panel and a staged row.
};

// Slabs do not depend on the number of rows, and so neither does the order of a sum.
template <class Product, class Format>
std::vector<Slab> CutIntoSlabs(const Matrix& matrix) {
  const int64_t most = Format::kScaleBytes ? RoundUp(kSlabInputs, matrix.group) : kSlabInputs;
  std::vector<Slab> slabs;
  for (Slab slab = {matrix}; slab.first_input < matrix.inputs; slab.first_input += most) {
    slab.matrix.inputs = std::min(most, matrix.inputs - slab.first_input);
    if (!Format::kScaleBytes) slab.matrix.group = slab.matrix.inputs;
    slab.layout = Layout::Of<Format>(slab.matrix);
    slabs.push_back(slab);
    slab.first_byte += slab.layout.panel_bytes;
    slab.first_staged += Product::StagedLength(slab.layout);
  }
  return slabs;
}

template <class Product, class Format>
void Run(const Matrix& matrix, const float* x, int64_t rows, const int32_t* sizes, const Result& result) {
  using Input = typename Product::Input;
  const Layout layout = Layout::Of<Format>(matrix);
  const std::vector<Slab> slabs = CutIntoSlabs<Product, Format>(matrix);
  const int64_t length = slabs.back().first_staged + Product::StagedLength(slabs.back().layout);
  const int64_t stride = sizeof(Input) * kPanel == kLine ? OddLines(length) : length;

  const int64_t slab_row_bytes = Product::StagedLength(slabs[0].layout) * sizeof(Input);
  const std::vector<Band> bands = CutIntoBands(sizes, matrix.experts, rows, slab_row_bytes);
  const int64_t live = RowsIn(bands);

  static thread_local Scratch<Input> staging;
  Input* const staged = staging.Reserve(live * stride);
  ParallelFor(CeilDiv(live, 8), [&](int64_t task) {
    for (int64_t row = task * 8; row < std::min(task * 8 + 8, live); ++row) {
      for (const Slab& slab : slabs) {
        const float* inputs = x + row * matrix.inputs + slab.first_input;
        Product::Stage(slab.matrix, slab.layout, inputs, staged + row * stride + slab.first_staged);
      }
    }
  });

  // If a band's whole rows overflow the cache, each slab of them meets several panels before the next slab evicts it.
  const auto overflows = [&](const Band& band) { return band.rows * stride * int64_t{sizeof(Input)} > kBandBytes; };
  const int64_t most = slabs.size() > 1 && std::any_of(bands.begin(), bands.end(), overflows) ? kSlabPanels : 1;
  ShareOut(bands, rows, matrix.outputs, most, result, [&](const Piece& piece) {
    const Band& band = piece.band;
    const uint8_t* panels = matrix.data + (band.expert * layout.panels + piece.first) * layout.panel_bytes;
    for (const Slab& slab : slabs) {
      for (int64_t panel = 0; panel < piece.count; ++panel) {
        const Tile<Input> tile = {staged + band.first * stride + slab.first_staged, stride,
                                  panels + panel * layout.panel_bytes + slab.first_byte,
                                  piece.apart * layout.panel_bytes, nullptr, kLine, slab.layout.blocks,
                                  slab.layout.lines, piece.SumsAt(0, 0, panel), piece.row_stride,
                                  piece.stream_stride, slab.first_input > 0};
        // What is multiplied next: this slab of the next panel, the first panel's next slab, or the next piece.
        int64_t next = layout.panel_bytes;
        if (panel + 1 == piece.count) {
          next = slab.layout.panel_bytes - (&slab == &slabs.back() ? 0 : panel * layout.panel_bytes);
        }
        const int streams = CeilDiv(layout.panels - piece.first - panel, piece.apart);
        MultiplyStreams<Product, Format>(tile, slab.layout, band.rows, streams, next);
      }
    }
  });
}

}  // namespace

int64_t TiledBytes(const Matrix& matrix) {
  const Layout layout = WithFormat(matrix.encoding, [&](auto format) { return Layout::Of<decltype(format)>(matrix); });
  return matrix.experts * layout.panels * layout.panel_bytes;
}

void Linear(const Matrix& matrix, const float* x, int64_t rows, const int32_t* sizes, [[maybe_unused]] bool exact,
            Result result) {
  WithFormat(matrix.encoding, [&](auto format) {
    using Format = decltype(format);
#ifdef TOMLM_INTEGER_DOTS
    if constexpr (Format::kScaleBytes > 0 && !std::is_same_v<Format, Fp8Format>) {
      if (!exact && matrix.group == kIntegerGroup) {
        return Run<IntegerProduct<Format>, Format>(matrix, x, rows, sizes, result);
      }
    }
#endif
#ifdef TOMLM_BFLOAT16_DOTS
    if constexpr (std::is_same_v<Format, Bfloat16Format>) {
      if (!exact) return Run<Bfloat16Product, Format>(matrix, x, rows, sizes, result);
    }
#endif
    Run<FloatProduct<Format>, Format>(matrix, x, rows, sizes, result);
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
