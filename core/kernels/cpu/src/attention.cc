// Paged attention with an online softmax.
//
// The queries that share a KV head, of all heads in its group and of neighbouring tokens, are the rows of one small
// matrix product, so the cache is read once for them all.
#include <cmath>

#include "pages.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int kTileRows = 6, kTilePanels = kRoomy ? 4 : 1, kBandRows = 96, kTilesBeforeWidening = 3;
constexpr int kBlockPages = 8, kBlockKeys = kBlockPages * kPanel;
// A lone token has too few rows to occupy the threads, so its keys are cut into spans.
constexpr int64_t kMostSpans = 8, kLeastSpanKeys = 256;
constexpr float kMasked = -1e30f;  // Finite, so that a span with no visible key makes no NaN.

// Rows of one sequence and KV head, against the keys from `first_key` up to `stop_key`.
struct Task {
  int64_t sequence, head, first_row, rows, first_key, stop_key;
  int64_t span, spans;  // The spans of the same rows are neighbours in the list of tasks.
  int64_t first_state;
};

// The softmax so far of one row. The weighted sum of values follows it in memory.
struct alignas(kLine) State {
  float top, total;
  float* mixed() { return reinterpret_cast<float*>(this + 1); }
};

// sums[panel][row] += a[row][i] * line_at(i, panel) for each i from `first` to `stop`. A line is a panel wide.
template <int kPanels, int kRows, class LineAt>
INLINE void Accumulate(Floats (&sums)[kPanels][kRows][kParts], const float* a, int64_t a_stride, int64_t first,
                       int64_t stop, const LineAt& line_at) {
  for (int64_t i = first; i < stop; ++i) {
    Floats entries[kPanels][kParts];
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      const auto* line = line_at(i, panel);
      UNROLL for (int part = 0; part < kParts; ++part) entries[panel][part] = Load(line + part * kLanes);
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Floats factor = Splat(a[row * a_stride + i]);
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        UNROLL for (int part = 0; part < kParts; ++part) MultiplyAdd(sums[panel][row][part], factor, entries[panel][part]);
      }
    }
  }
}

// Calls `body(sum, row, the column of its first lane)`.
template <int kPanels, int kRows, class Body>
INLINE void EachSum(Floats (&sums)[kPanels][kRows][kParts], const Body& body) {
  UNROLL for (int row = 0; row < kRows; ++row) {
    UNROLL for (int i = 0; i < kPanels * kParts; ++i) body(sums[i / kParts][row][i % kParts], row, i * kLanes);
  }
}

// The `count` pages of the keys from `start` on. If they are in the pool, those of the next block follow, to prefetch.
template <class Entry, bool kInPool>
struct Block {
  int64_t start, count;
  Page<Entry> pages[kInPool ? 2 * kBlockPages : kBlockPages];
  const Entry* values[kBlockKeys];  // Each key's.

  void ListValues(int64_t stride) {
    for (int key = 0; key < count * kPanel; ++key) values[key] = pages[key / kPanel].values + key % kPanel * stride;
  }
};

class Attender {
 public:
  Attender(const Attention& attention, const Pool& pool, const Batch& batch)
      : attention_(attention), pool_(pool), batch_(batch), group_(attention.heads / attention.kv_heads),
        state_lines_(1 + CeilDiv(attention.value_dim, kPanel)) {}

  void Run(const float* queries, float* out) {
    const std::vector<Task> tasks = Plan();
    if (tasks.empty()) return;
    static thread_local Scratch<State> states;
    states_ = states.Reserve((tasks.back().first_state + tasks.back().rows) * state_lines_);
    ParallelFor(tasks.size(), [&](int64_t index) {
      Visit(tasks[index], queries);
      if (tasks[index].spans == 1) Finish(tasks[index], out);
    });
    for (const Task& task : tasks) {
      if (task.spans > 1 && task.span == 0) Finish(task, out);
    }
  }

 private:
  int64_t Token(const Task& task, int64_t row) const {
    return batch_.offsets[task.sequence] + (task.first_row + row) / group_;
  }
  int64_t Head(const Task& task, int64_t row) const { return task.head * group_ + (task.first_row + row) % group_; }
  int64_t Position(const Task& task, int64_t row) const {
    return batch_.lengths[task.sequence] - (batch_.offsets[task.sequence + 1] - Token(task, row));
  }
  int64_t FirstVisible(int64_t position) const {
    if (attention_.window == 0) return 0;
    if (attention_.aligned_window) return position - position % attention_.window;
    return std::max<int64_t>(position - attention_.window + 1, 0);
  }
  int64_t LastVisible(const Task& task, int64_t row) const {
    const int64_t position = Position(task, row);
    if (!batch_.last_visible) return position;
    return std::clamp<int64_t>(batch_.last_visible[Token(task, row)], position, batch_.lengths[task.sequence] - 1);
  }
  State& StateOf(const Task& task, int64_t row) const { return states_[(task.first_state + row) * state_lines_]; }

  std::vector<Task> Plan() const {
    std::vector<Task> tasks;
    int64_t states = 0;
    for (int64_t sequence = 0; sequence < batch_.sequences; ++sequence) {
      const int64_t tokens = batch_.offsets[sequence + 1] - batch_.offsets[sequence], rows = tokens * group_;
      for (int64_t head = 0; head < attention_.kv_heads; ++head) {
        for (int64_t first_row = 0; first_row < rows; first_row += kBandRows) {
          Task task = {sequence, head, first_row, std::min<int64_t>(kBandRows, rows - first_row)};
          const int64_t first = FirstVisible(Position(task, 0)), stop = LastVisible(task, task.rows - 1) + 1;
          task.spans = tokens == 1 ? std::clamp<int64_t>((stop - first) / kLeastSpanKeys, 1, kMostSpans) : 1;
          const int64_t step = RoundUp(CeilDiv(stop - first, task.spans), kPanel);
          for (task.span = 0; task.span < task.spans; ++task.span, states += task.rows) {
            task.first_key = first + task.span * step;
            task.stop_key = std::min(task.first_key + step, stop);
            task.first_state = states;
            tasks.push_back(task);
          }
        }
      }
    }
    return tasks;
  }

  void Visit(const Task& task, const float* queries) const {
    const int64_t key_dim = attention_.key_dim;
    const float scale = attention_.scale;
    static thread_local Scratch<float> scaling;
    float* scaled = scaling.Reserve(task.rows * key_dim);
    // The rows lie too far apart for the core to foresee, so all are asked for before the first is read.
    const float* unscaled[kBandRows];
    for (int64_t row = 0; row < task.rows; ++row) {
      unscaled[row] = queries + (Token(task, row) * attention_.heads + Head(task, row)) * key_dim;
      for (int64_t i = 0; i < key_dim; i += kPanel) __builtin_prefetch(unscaled[row] + i);
    }
    int64_t positions[kBandRows], lasts[kBandRows];
    for (int64_t row = 0; row < task.rows; ++row) {
      for (int64_t i = 0; i < key_dim; ++i) scaled[row * key_dim + i] = unscaled[row][i] * scale;
      positions[row] = Position(task, row);
      lasts[row] = LastVisible(task, row);
      State& state = StateOf(task, row);
      const bool sink = attention_.sinks && task.span == 0;
      state.top = sink ? attention_.sinks[Head(task, row)] : kMasked;
      state.total = sink;
      std::fill_n(state.mixed(), (state_lines_ - 1) * kPanel, 0.0f);
    }
    const auto visit = [&](const auto& block) {
      for (int64_t row = 0; row < task.rows; row += kTileRows) {
        WithConstant<kTileRows>(task.rows - row, [&](auto rows) {
          VisitTile<rows>(task, block, row, scaled + row * key_dim, positions + row, lasts + row);
        });
      }
    };
    WithEntry(pool_.encoding, [&](auto entry) {
      const bool is_shared = task.rows > kTilesBeforeWidening * kTileRows && sizeof entry < sizeof(float);
      for (int64_t start = task.first_key / kPanel * kPanel; start < task.stop_key; start += kBlockKeys) {
        const auto block = Open<decltype(entry)>(task, start);
        is_shared || attention_.latent ? visit(Widened(block)) : visit(block);
      }
    });
  }

  template <class Entry>
  Block<Entry, true> Open(const Task& task, int64_t start) const {
    const Pages<Entry> pages(attention_, pool_, batch_, task.sequence, task.head);
    const int64_t first = start / kPanel, last = (task.stop_key - 1) / kPanel;
    Block<Entry, true> block;
    block.start = start, block.count = std::min<int64_t>(last + 1 - first, kBlockPages);
    for (int i = 0; i < 2 * kBlockPages; ++i) block.pages[i] = pages[std::min(first + i, last)];
    block.ListValues(attention_.value_dim);
    return block;
  }

  // A copy in float32, which spares each tile the conversion. It also gives a latent its values.
  template <class Entry>
  Block<float, false> Widened(const Block<Entry, true>& block) const {
    const int64_t key_size = attention_.key_dim * kPanel, value_dim = attention_.value_dim;
    // Rows an odd number of lines apart don't crowd into the same sets of the cache.
    const int64_t stride = (CeilDiv(value_dim, kPanel) | 1) * kPanel;
    Block<float, false> wide;
    wide.start = block.start, wide.count = block.count;
    const int64_t page_size = key_size + kPanel * stride;
    static thread_local Scratch<float> widening;
    float* const pages = widening.Reserve(block.count * page_size);
    for (int i = 0; i < block.count; ++i) {
      const Page<Entry>&from = block.pages[i], &next = block.pages[i + 1];
      float *const keys = pages + i * page_size, *const values = keys + key_size;
      wide.pages[i] = {values, keys, from.key_scales, from.value_scales};
      for (int64_t at = 0; at < key_size; at += kLanes) {
        __builtin_prefetch(next.keys + at);
        Write(keys + at, Load(from.keys + at));
      }
      if (attention_.latent) {  // The values are the keys' first elements, turned the other way.
        for (int64_t dim = 0; dim < value_dim; dim += kLanes) {
          for (int slot = 0; slot < kPanel; slot += kLanes) {
            TransposeSquare(keys + dim * kPanel + slot, kPanel, values + slot * stride + dim, stride);
          }
        }
        continue;
      }
      for (int slot = 0; slot < kPanel; ++slot) {
        for (int64_t dim = 0; dim < value_dim; dim += kLanes) {
          __builtin_prefetch(next.values + slot * value_dim + dim);
          Write(values + slot * stride + dim, Load(from.values + slot * value_dim + dim));
        }
      }
    }
    wide.ListValues(stride);
    return wide;
  }

  template <int kRows, class Block>
  void VisitTile(const Task& task, const Block& block, int64_t first_row, const float* queries,
                 const int64_t* positions, const int64_t* lasts) const {
    // Keys are counted from the start of the block. Only slots that some row sees are known to be finite.
    const int64_t first = std::max({FirstVisible(positions[0]), task.first_key, block.start}) - block.start;
    const int64_t stop = std::min({lasts[kRows - 1] + 1, task.stop_key, block.start + kBlockKeys}) - block.start;
    if (first >= stop) return;
    const int64_t first_page = first / kPanel, stop_page = CeilDiv(stop, kPanel);

    alignas(kLine) float weights[kRows][kBlockKeys];
    for (int64_t page = first_page; page < stop_page; page += kTilePanels) {
      WithConstant<kTilePanels>(stop_page - page, [&](auto pages) { Score<pages>(block, page, queries, weights); });
    }

    State* states[kRows];
    for (int row = 0; row < kRows; ++row) {
      states[row] = &StateOf(task, first_row + row);
      const int64_t own = positions[row] - block.start, seen_from = FirstVisible(positions[row]) - block.start;
      const int64_t seen_until = lasts[row] + 1 - block.start;
      Adjust(weights[row], first_page * kPanel, stop_page * kPanel, own, task, first_row + row);
      std::fill(weights[row] + first_page * kPanel, weights[row] + std::clamp(seen_from, first, stop), -INFINITY);
      std::fill(weights[row] + std::clamp(seen_until, first, stop), weights[row] + stop_page * kPanel, -INFINITY);
    }
    float decays[kRows];
    Soften(weights, first_page * kPanel, stop_page * kPanel, states, decays);
    for (int64_t key = first; pool_.scales && key < stop; ++key) {
      for (auto& row : weights) row[key] *= block.pages[key / kPanel].value_scales[key % kPanel];
    }

    for (int64_t dim = 0; dim < attention_.value_dim; dim += kTilePanels * kPanel) {
      WithConstant<kTilePanels>(CeilDiv(attention_.value_dim - dim, kPanel), [&](auto panels) {
        Mix<panels>(block, first, stop, dim, weights, decays, states);
      });
    }
  }

  // The queries times the keys of kPanels pages.
  template <int kPanels, int kRows, class Entry, bool kInPool>
  NOINLINE void Score(const Block<Entry, kInPool>& block, int64_t first_page, const float* queries,
                    float (&scores)[kRows][kBlockKeys]) const {
    const Page<Entry>* pages = block.pages + first_page;
    Floats sums[kPanels][kRows][kParts] = {};
    Accumulate(sums, queries, attention_.key_dim, 0, attention_.key_dim, [&](int64_t dim, int panel) INLINE_LAMBDA {
      if (kInPool) __builtin_prefetch(pages[panel].values + dim * kPanel);
      return pages[panel].keys + dim * kPanel;
    });
    EachSum(sums, [&](Floats sum, int row, int column) INLINE_LAMBDA {
      if (pool_.scales) sum *= Load(pages[column / kPanel].key_scales + column % kPanel);
      Write(&scores[row][first_page * kPanel + column], sum);
    });
  }

  // Shrinks kPanels panels of each row's mix, from `dim` on, and adds the weighted values of keys `first` to `stop`.
  // A last panel may run past the values and into the keys. Those lanes are never used.
  template <int kPanels, int kRows, class Entry, bool kInPool>
  NOINLINE void Mix(const Block<Entry, kInPool>& block, int64_t first, int64_t stop, int64_t dim,
                  const float (&weights)[kRows][kBlockKeys], const float* decays, State* const* states) const {
    Floats sums[kPanels][kRows][kParts];
    EachSum(sums, [&](Floats& sum, int row, int column) INLINE_LAMBDA { sum = Load(states[row]->mixed() + dim + column) * decays[row]; });
    Accumulate(sums, weights[0], kBlockKeys, first, stop, [&](uint64_t key, int panel) INLINE_LAMBDA {
      if (kInPool && panel * kPanel * sizeof(Entry) % kLine == 0) {
        const Entry* next_keys = block.pages[key / kPanel + kBlockPages].keys;
        __builtin_prefetch(next_keys + (dim + key % kPanel * kPanels + panel) * kPanel);
      }
      return block.values[key] + dim + panel * kPanel;
    });
    EachSum(sums, [&](Floats sum, int row, int column) INLINE_LAMBDA { Write(states[row]->mixed() + dim + column, sum); });
  }

  // Applies the cap and the position bias to the scores of a row whose own key is number `own`.
  INLINE void Adjust(float* scores, int64_t first, int64_t stop, int64_t own, const Task& task, int64_t row) const {
    if (const float cap = attention_.cap) {
      for (int64_t key = first; key < stop; key += kLanes) {
        Write(scores + key, cap - 2 * cap / (Exp(Load(scores + key) * (2 / cap)) + 1));
      }
    }
    if (attention_.slopes) {
      const float slope = attention_.slopes[Head(task, row)];
      for (int64_t key = first; key < stop; key += kLanes) {
        Write(scores + key, Load(scores + key) + slope * ToFloats(LaneNumbers() + static_cast<int32_t>(key - own)));
      }
    }
    if (attention_.biases) {
      const int64_t reach = attention_.bias_reach;
      const float* by_distance = attention_.biases + Head(task, row) * (2 * reach + 1) + reach;
      const int64_t near = std::clamp(own - reach, first, stop), far = std::clamp(own + reach, first, stop);
      for (int64_t key = first; key < near; ++key) scores[key] += by_distance[-reach];
      for (int64_t key = near; key < far; ++key) scores[key] += by_distance[key - own];
      for (int64_t key = far; key < stop; ++key) scores[key] += by_distance[reach];
    }
  }

  // Turns scores into weights, and gives the factor by which each row's earlier weights shrink. Each step waits for the
  // last, so the rows take them side by side.
  template <int kRows>
  static INLINE void Soften(float (&scores)[kRows][kBlockKeys], int64_t first, int64_t stop, State* const* states,
                            float* decays) {
    Floats tops[kRows], totals[kRows] = {};
    UNROLL for (int row = 0; row < kRows; ++row) tops[row] = Splat(states[row]->top);
    for (int64_t key = first; key < stop; key += kLanes) {
      UNROLL for (int row = 0; row < kRows; ++row) tops[row] = Max(tops[row], Load(scores[row] + key));
    }
    UNROLL for (int row = 0; row < kRows; ++row) tops[row] = Splat(MaxOf(tops[row]));
    for (int64_t key = first; key < stop; key += kLanes) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats weights = Exp(Load(scores[row] + key) - tops[row]);
        Write(scores[row] + key, weights);
        totals[row] += weights;
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row) {
      State& state = *states[row];
      decays[row] = Exp(state.top - tops[row])[0];
      state.top = tops[row][0];
      state.total = state.total * decays[row] + SumOf(totals[row]);
    }
  }

  // Joins the spans that start with `task`, and divides by the total weight.
  void Finish(const Task& task, float* out) const {
    const int64_t value_dim = attention_.value_dim;
    for (int64_t row = 0; row < task.rows; ++row) {
      State& state = StateOf(task, row);
      float* mixed = state.mixed();
      for (int64_t span = 1; span < task.spans; ++span) {
        State& other = StateOf(task, span * task.rows + row);
        const float top = std::max(state.top, other.top);
        const float ours = std::exp(state.top - top), theirs = std::exp(other.top - top);
        for (int64_t dim = 0; dim < value_dim; ++dim) mixed[dim] = mixed[dim] * ours + other.mixed()[dim] * theirs;
        state.total = state.total * ours + other.total * theirs;
        state.top = top;
      }
      float* to = out + (Token(task, row) * attention_.heads + Head(task, row)) * value_dim;
      const float inverse = 1 / state.total;
      for (int64_t dim = 0; dim < value_dim; ++dim) to[dim] = mixed[dim] * inverse;
    }
  }

  const Attention& attention_;
  const Pool& pool_;
  const Batch& batch_;
  const int64_t group_, state_lines_;
  State* states_ = nullptr;
};

}  // namespace

void Attend(const Attention& attention, const Pool& pool, const Batch& batch, const float* queries, float* out) {
  const int64_t width = attention.heads * attention.value_dim;
  std::fill(out + batch.offsets[batch.sequences] * width, out + batch.rows * width, 0.0f);
  Attender(attention, pool, batch).Run(queries, out);
}

}  // namespace tomlm
