// Reading rows that lie scattered in pages, on raw pointers. core/kernels/sparse defines what each function computes.
#pragma once

#include "kernels.h"

namespace tomlm {

// `entries` is [page][row][head][width], and for int8 `scales` is [page][row][head]. A page spans kPanel tokens.
struct RowPool {
  const void* entries;
  const float* scales;
  Encoding encoding;
  int64_t pages, rows, heads, width, every;
};

// Each of `count` query rows meets `keys` keys. An array with a stride of zero is shared by all of them.
struct KeyProducts {
  int64_t count, keys, vectors;
  const float* queries;  // [count][vectors][width]
  const int32_t *sequences, *slots;
  int64_t query_stride, sequence_stride, slot_stride;
};

// `out` is [count][keys][vectors]. The batch gives only its table.
void MultiplyKeys(const KeyProducts& products, const RowPool& pool, const Batch& batch, float* out);

// A key's score is the sum over the heads of `weight * relu(query . key)`.
struct Indexer {
  int64_t heads;
  const float* queries;  // [token][head][width]
  const float* weights;  // [token][head]
  RowPool keys;
};

// Some neighbouring tokens of one sequence, and some of its keys, which are numbered by group.
struct PairBlock {
  int64_t sequence, first_token, tokens, first_key, keys;
};

// `out` is [token][stride]. Each row needs room for `keys` rounded up to four panels.
void ScoreKeys(const Indexer& indexer, const Batch& batch, const PairBlock& pairs, float* out, int64_t stride);

struct RowAttention {
  Attention shape;       // Its sinks are [token][head].
  RowPool keys, values;  // If the shape is latent, the two are one.
  const int32_t* picks;  // [token][pick_heads][pick_count], or null for every visible key.
  int64_t pick_heads, pick_count;
  int64_t spans;  // Each query's keys are cut into this many parts, which threads can take apart.
};

// `out` is [token][head][value_dim], and `logsums` is [token][head].
void AttendRows(const RowAttention& attention, const Batch& batch, const float* queries, float* out, float* logsums);

}  // namespace tomlm
