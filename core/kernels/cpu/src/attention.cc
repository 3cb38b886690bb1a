// Paged attention.
//
// The queries that share a KV head, of all heads in its group and of neighbouring tokens, are the rows of one small
// matrix product, so the cache is read once for them all.
#include "softmax.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int kBandRows = 96;
// Above this many rows, it pays to convert each block of the cache to float32 once for all their tiles.
constexpr int kMostNarrowRows = 3 * kTileQueries;
// A lone token has too few rows to occupy the threads, so its keys are cut into spans.
constexpr int64_t kMostSpans = 8, kLeastSpanKeys = 256;

// Rows of one sequence and KV head, against the keys from `first_key` up to `stop_key`.
struct Task {
  int64_t sequence, head, first_row, rows, first_key, stop_key;
  int64_t span, spans;  // The spans of the same rows are neighbours in the list of tasks.
  int64_t first_softmax;
};

class Attender {
 public:
  Attender(const Attention& attention, const Pool& pool, const Batch& batch)
      : attention_(attention), pool_(pool), batch_(batch), group_(attention.heads / attention.kv_heads),
        stride_(Softmax::Stride(attention.value_dim)) {}

  void Run(const float* queries, float* out) {
    const std::vector<Task> tasks = Plan();
    if (tasks.empty()) return;
    static thread_local Scratch<Softmax> scratch;
    softmaxes_ = scratch.Reserve((tasks.back().first_softmax + tasks.back().rows) * stride_);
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
  Softmax& SoftmaxOf(const Task& task, int64_t row) const { return softmaxes_[(task.first_softmax + row) * stride_]; }

  std::vector<Task> Plan() const {
    std::vector<Task> tasks;
    int64_t softmaxes = 0;
    for (int64_t sequence = 0; sequence < batch_.sequences; ++sequence) {
      const int64_t tokens = batch_.offsets[sequence + 1] - batch_.offsets[sequence], rows = tokens * group_;
      for (int64_t head = 0; head < attention_.kv_heads; ++head) {
        for (int64_t first_row = 0; first_row < rows; first_row += kBandRows) {
          Task task = {sequence, head, first_row, std::min<int64_t>(kBandRows, rows - first_row)};
          const int64_t first = FirstVisible(Position(task, 0)), stop = LastVisible(task, task.rows - 1) + 1;
          task.spans = tokens == 1 ? std::clamp<int64_t>((stop - first) / kLeastSpanKeys, 1, kMostSpans) : 1;
          const int64_t step = RoundUp(CeilDiv(stop - first, task.spans), kPanel);
          for (task.span = 0; task.span < task.spans; ++task.span, softmaxes += task.rows) {
            task.first_key = first + task.span * step;
            task.stop_key = std::min(task.first_key + step, stop);
            task.first_softmax = softmaxes;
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
      const bool has_sink = attention_.sinks && task.span == 0;
      SoftmaxOf(task, row).Start(has_sink ? attention_.sinks + Head(task, row) : nullptr, attention_.value_dim);
    }

    // Keys are counted from the `start` of the block. Only slots that some row sees are known to be finite.
    const auto visit = [&](const auto& block, int64_t start) {
      ForEachTile(attention_, scaled, &SoftmaxOf(task, 0), task.rows, [&](auto& tile, int64_t first_row, int rows) {
        const int64_t first = std::max({FirstVisible(positions[first_row]), task.first_key, start}) - start;
        const int64_t stop = std::min({lasts[first_row + rows - 1] + 1, task.stop_key, start + kBlockKeys}) - start;
        if (first >= stop) return;
        tile.Add(block, first, stop, [&](int row_of_tile, float* scores) {
          const int64_t row = first_row + row_of_tile;
          AddPositionBias(scores, first / kPanel * kPanel, stop, positions[row] - start, task, row);
          Hide(scores, first, std::min(FirstVisible(positions[row]) - start, stop));
          Hide(scores, std::max(lasts[row] + 1 - start, first), stop);
        });
      });
    };
    WithEntry(pool_.encoding, [&](auto entry) {
      const bool widens = attention_.latent || (task.rows > kMostNarrowRows && sizeof entry < sizeof(float));
      for (int64_t start = task.first_key / kPanel * kPanel; start < task.stop_key; start += kBlockKeys) {
        const auto block = Open<decltype(entry)>(task, start);
        widens ? visit(Widened(block), start) : visit(block, start);
      }
    });
  }

  template <class Entry>
  Block<Entry, true> Open(const Task& task, int64_t start) const {
    const Pages<Entry> pages(attention_, pool_, batch_, task.sequence, task.head);
    const int64_t first = start / kPanel, last = (task.stop_key - 1) / kPanel;
    Block<Entry, true> block;
    block.count = std::min<int64_t>(last + 1 - first, kBlockPages);
    for (int i = 0; i < 2 * kBlockPages; ++i) block.pages[i] = pages[std::min(first + i, last)];
    block.ListValues(attention_.value_dim);
    return block;
  }

  // This also gives a latent its values.
  template <class Entry>
  WideBlock Widened(const Block<Entry, true>& block) const {
    const int64_t key_size = attention_.key_dim * kPanel, value_dim = attention_.value_dim;
    const int64_t stride = OddLines(value_dim), page_size = key_size + kPanel * stride;
    WideBlock wide;
    wide.count = block.count;
    static thread_local Scratch<float> widening;
    float* const pages = widening.Reserve(block.count * page_size);
    for (int i = 0; i < block.count; ++i) {
      const Page<Entry> from = block.pages[i], next = block.pages[i + 1];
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

  // The row's own key is number `own`.
  NOINLINE void AddPositionBias(float* scores, int64_t first, int64_t stop, int64_t own, const Task& task,
                                int64_t row) const {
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

  // Joins the spans that start with `task`, and divides by the total weight.
  void Finish(const Task& task, float* out) const {
    const int64_t value_dim = attention_.value_dim;
    for (int64_t row = 0; row < task.rows; ++row) {
      Softmax& softmax = SoftmaxOf(task, row);
      for (int64_t span = 1; span < task.spans; ++span) {
        softmax.Join(SoftmaxOf(task, span * task.rows + row), value_dim);
      }
      softmax.Finish(out + (Token(task, row) * attention_.heads + Head(task, row)) * value_dim, value_dim);
    }
  }

  const Attention& attention_;
  const Pool& pool_;
  const Batch& batch_;
  const int64_t group_, stride_;
  Softmax* softmaxes_ = nullptr;
};

}  // namespace

void Attend(const Attention& attention, const Pool& pool, const Batch& batch, const float* queries, float* out) {
  const int64_t width = attention.heads * attention.value_dim;
  std::fill(out + batch.offsets[batch.sequences] * width, out + batch.rows * width, 0.0f);
  Attender(attention, pool, batch).Run(queries, out);
}

}  // namespace tomlm
