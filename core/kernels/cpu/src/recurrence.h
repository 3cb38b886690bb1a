// The linear recurrence, on raw pointers. core/kernels/xla/recurrence.py defines what it computes.
#pragma once

#include "kernels.h"

namespace tomlm {

// Each array is [token][head], and the first three have one more axis.
struct Recurrence {
  int64_t heads, key_dim, value_dim;
  const float *queries, *keys, *values, *log_decay;
  const float* strength;  // Null unless this is the delta rule.
};

// `states` is [page][head][key_dim][value_dim], and the batch's table gives each sequence one page.
void Recur(const Recurrence& recurrence, const Batch& batch, float* states, float* out);

}  // namespace tomlm
