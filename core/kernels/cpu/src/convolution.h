// The causal depthwise convolution, on raw pointers. core/kernels/interface.py defines what it computes.
#pragma once

#include "kernels.h"

namespace tomlm {

struct Convolution {
  int64_t channels, taps, gap, ring_rows;
  const float* weights;  // [channel][tap], with the oldest tap first.
};

// `x` and `out` are [token][channel]. `tails` is [page][ring row][channel], and the table gives each sequence one page.
void Convolve(const Convolution& convolution, const Batch& batch, const float* x, float* tails, float* out);

}  // namespace tomlm
