// A linear map with a matrix for each block of its inputs, on raw pointers. core/kernels/interface.py defines it.
#pragma once

#include "kernels.h"

namespace tomlm {

// `entries` is [block][output][input], or if `transposed` [block][input][output], in float32 or bfloat16.
struct BlockMatrices {
  const void* entries;
  Encoding encoding;
  int64_t blocks, outputs, inputs;
  bool transposed;
};

// `x` is [row][block][input], and `out` is [row][block][output]. Rows from `live` on become zero.
void BlockLinear(const BlockMatrices& matrices, const float* x, int64_t rows, int64_t live, float* out);

}  // namespace tomlm
