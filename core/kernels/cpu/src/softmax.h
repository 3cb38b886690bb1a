// The inner loops of attention: an online softmax, in which a tile of queries takes in one block of keys at a time.
#pragma once

#include <cmath>

#include "pages.h"

namespace tomlm {

constexpr int kTileQueries = 6, kTilePanels = kRoomy ? 4 : 1;
constexpr int kBlockPages = 8, kBlockKeys = kBlockPages * kPanel;

// One query's softmax so far. The weighted sum of values follows it in memory.
struct alignas(kLine) Softmax {
  float top, total;

  // How far apart those of neighbouring queries lie.
  static int64_t Stride(int64_t value_dim) { return 1 + CeilDiv(value_dim, kPanel); }
  float* mixed() { return reinterpret_cast<float*>(this + 1); }

  // With no sink it gets a very low one, which the first real score erases. So a query with no key makes no NaN.
  void Start(const float* sink, int64_t value_dim) {
    constexpr float kLowest = -1e30f;
    top = sink ? std::max(*sink, kLowest) : kLowest;
    total = 1;
    std::fill_n(mixed(), RoundUp(value_dim, kPanel), 0.0f);
  }

  // Takes in the same query's softmax over other keys.
  void Join(Softmax& other, int64_t value_dim) {
    const float highest = std::max(top, other.top);
    const float ours = std::exp(top - highest), theirs = std::exp(other.top - highest);
    for (int64_t dim = 0; dim < value_dim; ++dim) mixed()[dim] = mixed()[dim] * ours + other.mixed()[dim] * theirs;
    total = total * ours + other.total * theirs;
    top = highest;
  }

  void Finish(float* out, int64_t value_dim) {
    const float inverse = 1 / total;
    for (int64_t dim = 0; dim < value_dim; ++dim) out[dim] = mixed()[dim] * inverse;
  }
};

// `count` pages of keys. If they are in the pool, those of the next block follow, to prefetch.
template <class Entry, bool kInPool>
struct Block {
  int64_t count;
  Page<Entry> pages[kInPool ? 2 * kBlockPages : kBlockPages];
  const Entry* values[kBlockKeys];  // Each key's.

  void ListValues(int64_t stride) {
    for (int page = 0; page < count; ++page) {
      const Entry* const first = pages[page].values;
      UNROLL for (int slot = 0; slot < kPanel; ++slot) values[page * kPanel + slot] = first + slot * stride;
    }
  }
};

// A copy of some keys in float32, which is in the cache already.
using WideBlock = Block<float, false>;

// Gives no weight to the keys from `first` to `stop`, if there are any. Inlined in every tile, these loops would take
// longer to compile than all the rest.
NOINLINE inline void Hide(float* scores, int64_t first, int64_t stop) {
  for (int64_t key = first; key < stop; ++key) scores[key] = -INFINITY;
}

NOINLINE inline void Cap(float* scores, int64_t first, int64_t stop, float cap) {
  for (int64_t key = first; key < stop; key += kLanes) {
    Write(scores + key, cap - 2 * cap / (Exp(Load(scores + key) * (2 / cap)) + 1));
  }
}

// Calls `body(start, length)` for runs of kLength from `first` to `stop`, and then for one of each half of that which
// still fits. Every length is a loop to compile.
template <int kLength, class Body>
INLINE void InRuns(int64_t first, int64_t stop, const Body& body) {
  for (; first + kLength <= stop; first += kLength) body(first, std::integral_constant<int, kLength>{});
  if constexpr (kLength > 1) InRuns<kLength / 2>(first, stop, body);
}

// kRows queries, which are already scaled, and their softmaxes.
template <int kRows>
class QueryTile {
 public:
  QueryTile(const Attention& shape, const float* queries, Softmax* softmaxes)
      : shape_(shape), queries_(queries), softmaxes_(softmaxes), stride_(Softmax::Stride(shape.value_dim)) {}

  // Takes in a block's keys from `first` to `stop`. Others may hold anything. `adjust(row, scores)` may change a row's
  // scores, in whole pages, before they count.
  template <class Entry, bool kInPool, class Adjust>
  INLINE void Add(const Block<Entry, kInPool>& block, int64_t first, int64_t stop, const Adjust& adjust) {
    const int64_t first_page = first / kPanel, stop_page = CeilDiv(stop, kPanel);
    InRuns<kTilePanels>(first_page, stop_page, [&](int64_t page, auto pages) { Score<pages>(block, page); });
    for (int row = 0; row < kRows; ++row) {
      if (shape_.cap) Cap(scores_[row], first_page * kPanel, stop_page * kPanel, shape_.cap);
      adjust(row, scores_[row]);
      Hide(scores_[row], first_page * kPanel, first);
      Hide(scores_[row], stop, stop_page * kPanel);
    }
    Soften(first_page * kPanel, stop_page * kPanel);
    for (int64_t key = first; block.pages[0].value_scales && key < stop; ++key) {
      for (auto& weights : scores_) weights[key] *= block.pages[key / kPanel].value_scales[key % kPanel];
    }
    InRuns<kTilePanels>(0, CeilDiv(shape_.value_dim, kPanel),
                        [&](int64_t panel, auto panels) { Mix<panels>(block, first, stop, panel * kPanel); });
  }

 private:
  Softmax& SoftmaxOf(int row) const { return softmaxes_[row * stride_]; }

  // sums[panel][row] += a[row][i] * line_at(i, panel) for each i from `first` to `stop`. A line is a panel wide.
  template <int kPanels, class LineAt>
  static INLINE void Accumulate(Floats (&sums)[kPanels][kRows][kParts], const float* a, int64_t a_stride, int64_t first,
                                int64_t stop, const LineAt& line_at) {
    for (int64_t i = first; i < stop; ++i) {
      Floats entries[kPanels * kParts];
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const auto* line = line_at(i, panel);
        UNROLL for (int part = 0; part < kParts; ++part) entries[panel * kParts + part] = Load(line + part * kLanes);
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats factor = Splat(a[row * a_stride + i]);
        UNROLL for (int v = 0; v < kPanels * kParts; ++v) {
          MultiplyAdd(sums[v / kParts][row][v % kParts], factor, entries[v]);
        }
      }
    }
  }

  // Calls `body(sum, row, the column of its first lane)`.
  template <int kPanels, class Body>
  static INLINE void EachSum(Floats (&sums)[kPanels][kRows][kParts], const Body& body) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int v = 0; v < kPanels * kParts; ++v) body(sums[v / kParts][row][v % kParts], row, v * kLanes);
    }
  }

  // The queries times the keys of kPanels pages.
  template <int kPanels, class Entry, bool kInPool>
  NOINLINE void Score(const Block<Entry, kInPool>& block, int64_t first_page) {
    const Page<Entry>* pages = block.pages + first_page;
    Floats sums[kPanels][kRows][kParts] = {};
    Accumulate(sums, queries_, shape_.key_dim, 0, shape_.key_dim, [&](int64_t dim, int panel) INLINE_LAMBDA {
      if (kInPool) __builtin_prefetch(pages[panel].values + dim * kPanel);
      return pages[panel].keys + dim * kPanel;
    });
    const bool is_scaled = pages->key_scales;
    EachSum(sums, [&](Floats sum, int row, int column) INLINE_LAMBDA {
      if (is_scaled) sum *= Load(pages[column / kPanel].key_scales + column % kPanel);
      Write(&scores_[row][first_page * kPanel + column], sum);
    });
  }

  // Turns scores into weights. Each of a row's steps waits for the last, so the rows take them side by side.
  NOINLINE void Soften(int64_t first, int64_t stop) {
    Floats tops[kRows], totals[kRows] = {};
    UNROLL for (int row = 0; row < kRows; ++row) tops[row] = Splat(SoftmaxOf(row).top);
    for (int64_t key = first; key < stop; key += kLanes) {
      UNROLL for (int row = 0; row < kRows; ++row) tops[row] = Max(tops[row], Load(scores_[row] + key));
    }
    UNROLL for (int row = 0; row < kRows; ++row) tops[row] = Splat(MaxOf(tops[row]));
    for (int64_t key = first; key < stop; key += kLanes) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats weights = Exp(Load(scores_[row] + key) - tops[row]);
        Write(scores_[row] + key, weights);
        totals[row] += weights;
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      Softmax& softmax = SoftmaxOf(row);
      decays_[row] = Exp(softmax.top - tops[row])[0];
      softmax.top = tops[row][0];
      softmax.total = softmax.total * decays_[row] + SumOf(totals[row]);
    }
  }

  // Shrinks kPanels panels of each row's mix, from `dim` on, and adds the weighted values of keys `first` to `stop`.
  // A last panel may run past the values. Those lanes are never used.
  template <int kPanels, class Entry, bool kInPool>
  NOINLINE void Mix(const Block<Entry, kInPool>& block, int64_t first, int64_t stop, int64_t dim) {
    float* mixed[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) mixed[row] = SoftmaxOf(row).mixed() + dim;
    Floats sums[kPanels][kRows][kParts];
    EachSum(sums, [&](Floats& sum, int row, int column) INLINE_LAMBDA {
      sum = Load(mixed[row] + column) * decays_[row];
    });
    Accumulate(sums, scores_[0], kBlockKeys, first, stop, [&](uint64_t key, int panel) INLINE_LAMBDA {
      if constexpr (kInPool) {
        const Entry* next_keys = block.pages[key / kPanel + kBlockPages].keys + (dim + key % kPanel * kPanels) * kPanel;
        if (panel * kPanel * sizeof(Entry) % kLine == 0) __builtin_prefetch(next_keys + panel * kPanel);
      }
      return block.values[key] + dim + panel * kPanel;
    });
    EachSum(sums, [&](Floats sum, int row, int column) INLINE_LAMBDA { Write(mixed[row] + column, sum); });
  }

  const Attention& shape_;
  const float* const queries_;
  Softmax* const softmaxes_;
  const int64_t stride_;
  alignas(kLine) float scores_[kRows][kBlockKeys];  // `Soften` turns them into weights.
  float decays_[kRows];                             // The factor by which each row's earlier weights shrink.
};

// Calls `body(tile, first_row, rows)` for each tile of `count` queries.
template <class Body>
void ForEachTile(const Attention& shape, const float* queries, Softmax* softmaxes, int64_t count, const Body& body) {
  const int64_t stride = Softmax::Stride(shape.value_dim);
  for (int64_t first = 0; first < count; first += kTileQueries) {
    WithConstant<kTileQueries>(count - first, [&](auto rows) {
      QueryTile<rows> tile(shape, queries + first * shape.key_dim, softmaxes + first * stride);
      body(tile, first, rows);
    });
  }
}

}  // namespace tomlm
