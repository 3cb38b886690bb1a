// The choice of keys for sparse attention, on raw pointers. core/kernels/sparse/kernel.py defines what it computes.
#pragma once

#include <cstdint>

#include "rows.h"

namespace tomlm {

// Each row has `count` places: the best candidates so far, and then empty ones, which have a score of -infinity.
struct Shortlists {
  float* scores;
  int32_t* numbers;
  int64_t rows, count;
};

// Offers each row `offered` more candidates, numbered from `first`, which is past all that it holds.
// The candidates in a row stay in rising order of their numbers.
void KeepBest(const Shortlists& lists, const float* scores, int64_t offered, int32_t first);

// Fills a shortlist for each row of the batch from the keys that it sees, which are numbered by group. The first group
// that has not yet ended has `open_score`.
void KeepBestIndexed(const Shortlists& lists, const Indexer& indexer, const Batch& batch, float open_score);

}  // namespace tomlm
