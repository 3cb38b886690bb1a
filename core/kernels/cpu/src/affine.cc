// Cuts a product with an affine matrix into tasks. A lone row meets the weights as they are unpacked. For more rows, a
// few panels are unpacked first, so that one inner loop serves codes of every width.
#include "affine_products.h"
#include "bands.h"

namespace tomlm {
namespace {

// A tile of this many rows and panels fills the registers.
constexpr int kRowsAtOnce = kRoomy ? 6 : 4, kPanelsAtOnce = kRoomy ? 2 : 1, kVectors = kPanelsAtOnce * kParts;

// The two functions that know a matrix's codes.
template <class Product>
struct Reader {
  // Multiplies one row by `count` panels that are `stride` bytes apart.
  void (*multiply_row)(const AffineLayout&, const uint8_t* panels, int64_t stride, int count,
                       const typename Product::Input* x, Floats (*sums)[1][kParts]);
  // Writes a panel's `kParts` vectors for each unit, with the units `kVectors` apart. Meanwhile the first half of
  // the next panel is fetched, so that memory is busy both while weights are unpacked and while they are multiplied.
  void (*unpack)(const AffineLayout&, const uint8_t* panel, typename Product::Weights* to);
};

template <class Product, class Format, int kHalves>
void MultiplyRow(const AffineLayout& shared, const uint8_t* panels, int64_t stride, int count,
                 const typename Product::Input* x, Floats (*sums)[1][kParts]) {
  const AffineLayout layout = shared;  // A copy, which the compiler knows that no store changes.
  // The streams take turns by block, so each fetches for its next turn.
  const int64_t ahead = std::clamp(layout.block_bytes, kPrefetchBytes / kStreams, kPrefetchBytes);
  for (int64_t block = 0; block < layout.blocks; ++block, panels += layout.block_bytes, x += layout.units) {
    for (int panel = 0; panel < count; ++panel) {
      const uint8_t* start = panels + panel * stride;
      Prefetch(start + ahead, layout.first_unit);
      Floats own[1][kParts];
      std::copy_n(sums[panel][0], kParts, own[0]);
      layout.ForEachUnit<kHalves>(start, [&](int64_t unit, const uint8_t* codes, const auto& groups) INLINE_LAMBDA {
        Prefetch(codes + ahead, Format::kBits * kLine);
        typename Product::Weights weights[kParts];
        UNROLL for (int part = 0; part < kParts; ++part) {
          Product::template Unpack<Format>(codes + part * sizeof(Words), layout.table, groups[part], weights[part]);
        }
        Product::Add(own, {x + unit}, weights);
      });
      std::copy_n(own[0], kParts, sums[panel][0]);
    }
  }
}

template <class Product, class Format, int kHalves>
void UnpackPanel(const AffineLayout& shared, const uint8_t* panel, typename Product::Weights* to) {
  const AffineLayout layout = shared;
  const uint8_t* ahead = panel + layout.panel_bytes;
  const int64_t pace = layout.block_bytes / (2 * layout.units);
  for (int64_t block = 0; block < layout.blocks; ++block, panel += layout.block_bytes) {
    layout.ForEachUnit<kHalves>(panel, [&](int64_t, const uint8_t* codes, const auto& groups) INLINE_LAMBDA {
      Prefetch(ahead, pace);
      ahead += pace;
      for (int part = 0; part < kParts; ++part) {
        Product::template Unpack<Format>(codes + part * sizeof(Words), layout.table, groups[part], to[part]);
      }
      to += kVectors;
    });
  }
}

template <class Product, class Format, int kHalves>
constexpr Reader<Product> kReader = {MultiplyRow<Product, Format, kHalves>, UnpackPanel<Product, Format, kHalves>};

// Meanwhile `pace` bytes are fetched for each unit, from `ahead` and from the same place in the tile's other panels.
template <class Product, int kRows>
NOINLINE void MultiplyTile(const typename Product::Input* x, const typename Product::Weights* weights, int64_t units,
                           const uint8_t* ahead, int64_t stride, int64_t pace, Floats (*out)[kVectors]) {
  Floats sums[kRows][kVectors] = {};
  const typename Product::Input* rows[kRows];
  UNROLL for (int row = 0; row < kRows; ++row) rows[row] = x + row * units;
  for (int64_t unit = 0; unit < units; ++unit, weights += kVectors, ahead += pace) {
    UNROLL for (int panel = 0; panel < kPanelsAtOnce; ++panel) Prefetch(ahead + panel * stride, pace);
    Product::Add(sums, rows, weights);
    UNROLL for (auto*& row : rows) asm("" : "+r"(++row));  // Or GCC keeps an address for every word of every row.
  }
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) out[row][v] = sums[row][v];
  }
}

// A piece has one panel of each stream.
template <class Product>
void MultiplyPiece(const AffineLayout& layout, Reader<Product> reader, const Piece& piece,
                   const typename Product::Input* x) {
  const Band& band = piece.band;
  const int64_t units = layout.blocks * layout.units, stride = piece.apart * layout.panel_bytes;
  const int count = CeilDiv(layout.panels - piece.first, piece.apart);
  const uint8_t* panels = layout.data + (band.expert * layout.panels + piece.first) * layout.panel_bytes;
  const auto write = [&](int64_t row, int stream, const Floats* sums) {
    std::memcpy(piece.SumsAt(row, stream), sums, kLine);
  };

  if (band.rows == 1) {
    Floats sums[kStreams][1][kParts] = {};
    reader.multiply_row(layout, panels, stride, count, x, sums);
    for (int panel = 0; panel < count; ++panel) write(0, panel, sums[panel][0]);
    return;
  }
  static thread_local Scratch<typename Product::Weights> unpacking;
  auto* const weights = unpacking.Reserve(units * kVectors);
  const int64_t tiles = CeilDiv(band.rows, kRowsAtOnce), pace = CeilDiv(layout.panel_bytes, 2 * tiles * units);
  for (int panel = 0; panel < count; panel += kPanelsAtOnce, panels += kPanelsAtOnce * stride) {
    // A tile that lacks a panel multiplies what was there before, and that result is dropped.
    const int real = std::min(kPanelsAtOnce, count - panel);
    for (int i = 0; i < real; ++i) reader.unpack(layout, panels + i * stride, weights + i * kParts);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t height = CeilDiv(band.rows - row, tiles - tile);
      const uint8_t* ahead = panels + layout.panel_bytes * 3 / 2 + tile * units * pace;
      Floats sums[kRowsAtOnce][kVectors];
      WithConstant<kRowsAtOnce>(height, [&](auto rows) {
        MultiplyTile<Product, rows>(x + row * units, weights, units, ahead, stride, pace, sums);
      });
      for (int64_t done = 0; done < height; ++done, ++row) {
        for (int i = 0; i < real; ++i) write(row, panel + i, sums[done] + i * kParts);
      }
    }
  }
}

template <class Product>
NOINLINE void Run(const AffineLayout& layout, Reader<Product> reader, const float* x, int64_t rows,
                  const int32_t* sizes, const Result& result) {
  using Input = typename Product::Input;
  const int64_t units = layout.blocks * layout.units;
  const std::vector<Band> bands = CutIntoBands(sizes, layout.experts, rows, units * sizeof(Input));
  const int64_t live = RowsIn(bands);

  static thread_local Scratch<Input> staging;
  Input* const staged = staging.Reserve(live * units);
  ParallelFor(CeilDiv(live, 8), [&](int64_t task) {
    for (int64_t row = task * 8; row < std::min(task * 8 + 8, live); ++row) {
      const float* inputs = x + row * layout.inputs;
      Input* to = staged + row * units;
      int64_t unit = 0;
      for (; unit < layout.inputs / kUnit; ++unit) Product::Stage(inputs + unit * kUnit, to[unit]);
      for (; unit < units; ++unit) {
        float padded[kUnit] = {};
        std::copy(inputs + std::min(unit * kUnit, layout.inputs), inputs + layout.inputs, padded);
        Product::Stage(padded, to[unit]);
      }
    }
  });

  ShareOut(bands, rows, layout.outputs, 1, result, [&](const Piece& piece) {
    MultiplyPiece(layout, reader, piece, staged + piece.band.first * units);
  });
}

// Calls `body(format, halves)`, with the number of groups in a unit as a compile-time constant.
template <class Body>
void WithForm(const AffineMatrix& matrix, const Body& body) {
  WithCodes(matrix, [&](auto format) {
    WithConstant<2>(matrix.group < kUnit ? 2 : 1, [&](auto halves) { body(format, halves); });
  });
}

}  // namespace

int64_t TiledBytes(const AffineMatrix& matrix) {
  const bool is_group = matrix.group == kUnit / 2 || (matrix.group > 0 && matrix.group % kUnit == 0);
  if (!is_group || matrix.block <= 0 || matrix.block % kUnit || matrix.block % matrix.group) return 0;
  if (matrix.bits < 2 || matrix.bits > 8) return 0;
  const AffineLayout layout(matrix);
  return matrix.experts * layout.panels * layout.panel_bytes;
}

void Linear(const AffineMatrix& matrix, const float* x, int64_t rows, const int32_t* sizes, [[maybe_unused]] bool exact,
            Result result) {
  const AffineLayout layout(matrix);
  WithForm(matrix, [&](auto format, auto halves) {
    using Format = decltype(format);
#ifdef TOMLM_INTEGER_DOTS
    using Integers = AffineIntegers<StepsFor<Format>, halves>;
    if (!exact) return Run(layout, kReader<Integers, Format, halves>, x, rows, sizes, result);
#endif
    Run(layout, kReader<AffineFloats, Format, halves>, x, rows, sizes, result);
  });
}

void Embed(const AffineMatrix& matrix, const int32_t* ids, int64_t rows, float* out) {
  const AffineLayout layout(matrix);
  Reader<AffineFloats> reader{};
  WithForm(matrix, [&](auto format, auto halves) { reader = kReader<AffineFloats, decltype(format), halves>; });
  ParallelFor(rows, [&](int64_t row) {
    static thread_local Scratch<AffineFloats::Weights> unpacking;
    AffineFloats::Weights* weights = unpacking.Reserve(layout.blocks * layout.units * kVectors);
    const int64_t id = std::clamp<int64_t>(ids[row], 0, matrix.outputs - 1), lane = id % kPanel;
    reader.unpack(layout, matrix.data + id / kPanel * layout.panel_bytes, weights);
    for (int64_t i = 0; i < matrix.inputs; ++i) {
      out[row * matrix.inputs + i] = weights[i / kUnit * kVectors + lane / kLanes].values[i % kUnit][lane % kLanes];
    }
  });
}

}  // namespace tomlm
