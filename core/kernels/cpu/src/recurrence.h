// The recurrences, on raw pointers. core/kernels/xla/recurrence.py defines what they compute.
#pragma once

#include "kernels.h"

namespace tomlm {

// Each array is [token][head], and the first three have one more axis.
struct Recurrence {
  int64_t heads, key_dim, value_dim;
  const float *queries, *keys, *values, *log_decay;
  const float* strength;  // Null unless this is the delta rule.
  bool decays_by_channel = false;  // Whether `log_decay` has the keys' last axis too.
};

// `rates` is [head][value_dim][key_dim]. The others are [token][head][dim], and `steps` is as wide as `values`.
struct SelectiveScan {
  int64_t heads, key_dim, value_dim;
  const float *queries, *keys, *values, *steps, *rates;
};

// `states` is [page][head][key_dim][value_dim], and the batch's table gives each sequence one page.
void Recur(const Recurrence& recurrence, const Batch& batch, float* states, float* out);
void Scan(const SelectiveScan& scan, const Batch& batch, float* states, float* out);

}  // namespace tomlm
