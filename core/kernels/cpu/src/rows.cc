// Attention and the indexer transpose the rows that they gather, so that each lane holds one key. For plain products
// each lane holds one of the query's vectors instead, and a key's elements are broadcast.
#include "rows.h"

#include "softmax.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int kRowBlock = 16, kRowTile = 8;
constexpr int64_t kKeysOfTask = 512, kPrefetched = 32, kGatheredPages = 4;
constexpr int kScoredVectors = kRoomy ? 4 : 2, kScoredKeys = kScoredVectors * kLanes, kScoredHeads = 4;

INLINE int64_t RowIndex(const RowPool& pool, const Batch& batch, int64_t sequence, uint32_t slot, int64_t head) {
  const int64_t page = batch.table[sequence * batch.table_width + slot / kPanel % uint32_t(batch.table_width)];
  const int64_t row = slot % kPanel / uint32_t(pool.every);
  return (std::clamp<int64_t>(page, 0, pool.pages - 1) * pool.rows + row) * pool.heads + head;
}

// Prefetches some elements of kRowTile rows from `first` on, as far as rows are `listed`.
INLINE void PrefetchRows(const RowPool& pool, const int64_t* indices, int64_t listed, int64_t first, int64_t start,
                         int64_t stop) {
  const int64_t size = pool.encoding == Encoding::kFloat32 ? 4 : pool.encoding == Encoding::kBfloat16 ? 2 : 1;
  for (int64_t row = first; row < std::min(first + kRowTile, listed); ++row) {
    const uint8_t* from = static_cast<const uint8_t*>(pool.entries) + (indices[row] * pool.width + start) * size;
    Prefetch(from, (std::min(stop, pool.width) - start) * size);
  }
}

// Makes the first block of the `listed` rows in float32, with zeros for any that it lacks.
void ReadBlock(const RowPool& pool, const int64_t* indices, int64_t listed, float* block, int64_t stride) {
  const int64_t width = pool.width, count = std::min<int64_t>(listed, kRowBlock);
  WithEntry(pool.encoding, [&](auto entry) {
    for (int row = 0; row < count; ++row) {
      const auto* from = static_cast<const decltype(entry)*>(pool.entries) + indices[row] * width;
      const float scale = pool.scales ? pool.scales[indices[row]] : 1;
      for (int64_t at = 0; at < width; at += kLanes) {
        WriteSome(block + row * stride + at, scale * LoadSome(from + at, width - at), width - at);
      }
    }
  });
  std::fill(block + count * stride, block + kRowBlock * stride, 0.0f);
}

// Makes a vector for each element of kLanes unscaled rows from `first` on, and fetches those that are `ahead` further
// on. The last of the `listed` rows stands for any after it. `columns` needs room for the width in whole vectors.
void ReadColumns(const RowPool& pool, const int64_t* indices, int64_t listed, int64_t first, int64_t ahead,
                 Floats* columns) {
  const int64_t width = pool.width;
  WithEntry(pool.encoding, [&](auto entry) {
    using Entry = decltype(entry);
    const Entry* const entries = static_cast<const Entry*>(pool.entries);
    const Entry *rows[kLanes], *later[kLanes];
    for (int row = 0; row < kLanes; ++row) {
      rows[row] = entries + indices[std::min(first + row, listed - 1)] * width;
      later[row] = entries + indices[std::min(first + row + ahead, listed - 1)] * width;
    }
    const auto turn = [&](int64_t at, int64_t count) INLINE_LAMBDA {
      const auto row_at = [&](int row) INLINE_LAMBDA { return LoadSome(rows[row] + at, count); };
      TransposeSquare(row_at, reinterpret_cast<float*>(columns + at), kLanes);
    };
    int64_t at = 0;
    for (; at + kLanes <= width; at += kLanes) {
      if (at * sizeof entry % kLine == 0) {
        UNROLL for (const auto* row : later) Prefetch(row + at);
      }
      turn(at, kLanes);
    }
    if (at < width) turn(at, width - at);
  });
}

// Turns [vectors][width] into [group of kLanes vectors][width], with zeros in the lanes left over.
void SpreadOverLanes(const float* from, int64_t vectors, int64_t width, Floats* to) {
  std::fill_n(to, CeilDiv(vectors, kLanes) * width, Floats{});
  for (int64_t vector = 0; vector < vectors; ++vector) {
    float* lane = reinterpret_cast<float*>(to + vector / kLanes * width) + vector % kLanes;
    for (int64_t at = 0; at < width; ++at) lane[at * kLanes] = from[vector * width + at];
  }
}

// Scattered rows are slow to arrive. So between its products it calls `prefetch(first_row, start, stop)` for each piece
// of the next block.
template <class Fetch>
INLINE void MultiplyBlock(const float* block, const Floats* queries, int64_t width, Floats (&products)[kRowBlock],
                          const Fetch& prefetch) {
  for (int first = 0; first < kRowBlock; first += kRowTile) {
    Floats sums[kRowTile] = {};
    for (int64_t start = 0; start < width; start += kPrefetched) {
      prefetch(kRowBlock + first, start, start + kPrefetched);
      for (int64_t at = start; at < std::min(start + kPrefetched, width); ++at) {
        UNROLL for (int row = 0; row < kRowTile; ++row) sums[row] += block[(first + row) * width + at] * queries[at];
      }
    }
    UNROLL for (int row = 0; row < kRowTile; ++row) products[first + row] = sums[row];
  }
}

// Adds kHeads terms to the scores of kScoredVectors vectors of keys, whose columns are `stride` apart.
template <int kHeads>
INLINE void AddHeads(const float* queries, const float* weights, int64_t width, const Floats* columns, int64_t stride,
                     Floats (&scores)[kScoredVectors]) {
  Floats products[kHeads][kScoredVectors] = {};
  for (int64_t at = 0; at < width; ++at) {
    UNROLL for (int head = 0; head < kHeads; ++head) {
      UNROLL for (int part = 0; part < kScoredVectors; ++part) {
        products[head][part] += queries[head * width + at] * columns[part * stride + at];
      }
    }
  }
  UNROLL for (int head = 0; head < kHeads; ++head) {
    UNROLL for (int part = 0; part < kScoredVectors; ++part) {
      scores[part] += weights[head] * Max(Floats{}, products[head][part]);
    }
  }
}

INLINE void ScoreColumns(const Indexer& indexer, int64_t token, const Floats* columns, int64_t stride, float* out) {
  const int64_t width = indexer.keys.width, stop = (token + 1) * indexer.heads;
  Floats scores[kScoredVectors] = {};
  int64_t head = token * indexer.heads;
  for (; head + kScoredHeads <= stop; head += kScoredHeads) {
    AddHeads<kScoredHeads>(indexer.queries + head * width, indexer.weights + head, width, columns, stride, scores);
  }
  for (; head < stop; ++head) {
    AddHeads<1>(indexer.queries + head * width, indexer.weights + head, width, columns, stride, scores);
  }
  UNROLL for (int part = 0; part < kScoredVectors; ++part) Write(out + part * kLanes, scores[part]);
}

// The first block of the `listed` rows, as pages in float32.
WideBlock Gather(const RowAttention& attention, const int64_t* indices, int64_t listed) {
  const Attention& shape = attention.shape;
  const int64_t key_stride = OddLines(shape.key_dim), value_stride = OddLines(attention.values.width);
  thread_local Scratch<float> pages, rows;
  WideBlock block;
  block.count = std::min<int64_t>(CeilDiv(listed, kPanel), kGatheredPages);
  float* keys = pages.Reserve(block.count * kPanel * (key_stride + value_stride));
  for (int page = 0; page < block.count; ++page, indices += kPanel, listed -= kPanel) {
    float* const values = keys + kPanel * key_stride;
    float* const key_rows = shape.latent ? values : rows.Reserve(kPanel * key_stride);
    ReadBlock(attention.keys, indices, listed, key_rows, key_stride);
    if (!shape.latent) ReadBlock(attention.values, indices, listed, values, value_stride);
    for (int64_t dim = 0; dim < shape.key_dim; dim += kLanes) {
      for (int row = 0; row < kPanel; row += kLanes) {
        TransposeSquare(key_rows + row * key_stride + dim, key_stride, keys + dim * kPanel + row, kPanel);
      }
      // Scattered rows are slow to arrive, so the next page's are fetched meanwhile.
      for (int row = kPanel; dim % kPrefetched == 0 && row < 2 * kPanel; row += kRowTile) {
        PrefetchRows(attention.keys, indices, listed, row, dim, dim + kPrefetched);
        if (!shape.latent) PrefetchRows(attention.values, indices, listed, row, dim, dim + kPrefetched);
      }
    }
    block.pages[page] = {values, keys, nullptr, nullptr};
    keys = values + kPanel * value_stride;
  }
  block.ListValues(value_stride);
  return block;
}

// `queries` and `softmaxes` are those of the heads that share one KV head.
void AttendSpan(const RowAttention& attention, const Batch& batch, int64_t token, int64_t head, int64_t span,
                const float* queries, Softmax* softmaxes) {
  const int32_t* end = std::upper_bound(batch.offsets, batch.offsets + batch.sequences, token);
  const int64_t sequence = end - batch.offsets - 1, own = batch.lengths[sequence] - (*end - token);
  const int64_t window = attention.shape.window, every = attention.keys.every;
  int64_t first = 0;
  if (window) first = attention.shape.aligned_window ? own - own % window : std::max<int64_t>(own - window + 1, 0);
  const int32_t* picks = attention.picks;
  if (picks) picks += (token * attention.pick_heads + head % attention.pick_heads) * attention.pick_count;

  const int64_t listed = picks ? attention.pick_count : (own + 1) / every - first / every;
  const int64_t share = RoundUp(CeilDiv(listed, attention.spans), kRowBlock);
  thread_local Scratch<int64_t> scratch;
  int64_t *const indices = scratch.Reserve(share), count = 0;
  for (int64_t at = span * share; at < std::min(listed, (span + 1) * share); ++at) {
    if (picks && picks[at] < 0) continue;
    const int64_t slot = ((picks ? picks[at] / every : first / every + at) + 1) * every - 1;
    if (slot >= first && slot <= own) indices[count++] = RowIndex(attention.keys, batch, sequence, slot, head);
  }
  const Attention& shape = attention.shape;
  for (int64_t done = 0; done < count; done += kGatheredPages * kPanel) {
    const WideBlock block = Gather(attention, indices + done, count - done);
    ForEachTile(shape, queries, softmaxes, shape.heads / shape.kv_heads, [&](auto& tile, int64_t, int) {
      tile.Add(block, 0, std::min(count - done, block.count * kPanel), [](int, float*) {});
    });
  }
}

}  // namespace

void MultiplyKeys(const KeyProducts& products, const RowPool& pool, const Batch& batch, float* out) {
  const int64_t width = pool.width, vectors = products.vectors, parts = CeilDiv(products.keys, kKeysOfTask);
  // Neighbouring tasks read the same keys, if the queries share them.
  ParallelFor(parts * products.count, [&](int64_t task) {
    const int64_t row = task % products.count, start = task / products.count * kKeysOfTask;
    const int64_t stated = products.sequences[row * products.sequence_stride];
    const int64_t sequence = std::clamp<int64_t>(stated, 0, batch.sequences - 1);
    const int32_t* slots = products.slots + row * products.slot_stride;
    thread_local Scratch<Floats> lanes;
    thread_local Scratch<float> blocks;
    Floats* const queries = lanes.Reserve(CeilDiv(vectors, kLanes) * width);
    float* const block = blocks.Reserve(kRowBlock * width);
    SpreadOverLanes(products.queries + row * products.query_stride, vectors, width, queries);

    const int64_t keys = std::min(kKeysOfTask, products.keys - start);
    int64_t indices[kKeysOfTask];
    for (int64_t key = 0; key < keys; ++key) indices[key] = RowIndex(pool, batch, sequence, slots[start + key], 0);

    for (int64_t key = 0; key < keys; key += kRowBlock) {
      const int count = std::min<int64_t>(kRowBlock, keys - key);
      ReadBlock(pool, indices + key, keys - key, block, width);
      for (int64_t vector = 0; vector < vectors; vector += kLanes) {
        Floats sums[kRowBlock];
        MultiplyBlock(block, queries + vector / kLanes * width, width, sums, [&](auto... piece) {
          if (vector == 0) PrefetchRows(pool, indices + key, keys - key, piece...);
        });
        for (int at = 0; at < count; ++at) {
          WriteSome(out + (row * products.keys + start + key + at) * vectors + vector, sums[at], vectors - vector);
        }
      }
    }
  });
}

void ScoreKeys(const Indexer& indexer, const Batch& batch, const PairBlock& pairs, float* out, int64_t stride) {
  const RowPool& pool = indexer.keys;
  const int64_t width = pool.width, padded_width = RoundUp(width, kLanes);
  ParallelFor(CeilDiv(pairs.keys, kKeysOfTask), [&](int64_t task) {
    thread_local Scratch<Floats> vectors;
    Floats* const columns = vectors.Reserve(kScoredVectors * padded_width);

    const int64_t start = task * kKeysOfTask, keys = std::min(kKeysOfTask, pairs.keys - start);
    int64_t indices[kKeysOfTask];
    for (int64_t key = 0; key < keys; ++key) {
      indices[key] = RowIndex(pool, batch, pairs.sequence, (pairs.first_key + start + key + 1) * pool.every - 1, 0);
    }
    for (int64_t key = 0; key < keys; key += kScoredKeys) {
      for (int part = 0; part < kScoredVectors; ++part) {
        ReadColumns(pool, indices, keys, key + part * kLanes, kScoredKeys, columns + part * padded_width);
      }
      for (int64_t token = 0; token < pairs.tokens; ++token) {
        ScoreColumns(indexer, pairs.first_token + token, columns, padded_width, out + token * stride + start + key);
      }
    }
  });
}

void AttendRows(const RowAttention& attention, const Batch& batch, const float* queries, float* out, float* logsums) {
  const Attention& shape = attention.shape;
  const int64_t live = batch.offsets[batch.sequences], group = shape.heads / shape.kv_heads;
  std::fill(out + live * shape.heads * shape.value_dim, out + batch.rows * shape.heads * shape.value_dim, 0.0f);
  std::fill(logsums + live * shape.heads, logsums + batch.rows * shape.heads, 0.0f);

  // A query is one token's heads of one KV head.
  const int64_t count = shape.kv_heads * live, spans = attention.spans, value_dim = shape.value_dim;
  const int64_t stride = Softmax::Stride(value_dim), size = group * stride;
  const auto first_head = [&](int64_t query) { return query % live * shape.heads + query / live * group; };
  const auto attend = [&](int64_t query, int64_t span, Softmax* softmaxes) {
    const int64_t at = first_head(query);
    thread_local Scratch<float> scaling;
    float* const scaled = scaling.Reserve(group * shape.key_dim);
    const float* const own = queries + at * shape.key_dim;
    std::transform(own, own + group * shape.key_dim, scaled, [scale = shape.scale](float x) { return scale * x; });
    for (int64_t head = 0; head < group; ++head) {
      softmaxes[head * stride].Start(shape.sinks && span == 0 ? shape.sinks + at + head : nullptr, value_dim);
    }
    AttendSpan(attention, batch, query % live, query / live, span, scaled, softmaxes);
  };
  const auto finish = [&](int64_t query, Softmax* softmaxes) {
    for (int64_t head = 0, at = first_head(query); head < group; ++head, ++at) {
      Softmax& softmax = softmaxes[head * stride];
      for (int64_t span = 1; span < spans; ++span) softmax.Join(softmaxes[span * size + head * stride], value_dim);
      softmax.Finish(out + at * value_dim, value_dim);
      logsums[at] = softmax.top + std::log(softmax.total);
    }
  };

  thread_local Scratch<Softmax> scratch;
  if (spans == 1) {
    return ParallelFor(count, [&](int64_t query) {
      attend(query, 0, scratch.Reserve(size));
      finish(query, scratch.Reserve(size));
    });
  }
  Softmax* const softmaxes = scratch.Reserve(count * spans * size);
  ParallelFor(count * spans, [&](int64_t task) { attend(task / spans, task % spans, softmaxes + task * size); });
  ParallelFor(count, [&](int64_t query) { finish(query, softmaxes + query * spans * size); });
}

}  // namespace tomlm
