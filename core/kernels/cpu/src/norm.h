// Norms, on raw pointers. core/kernels/xla/norm.py defines what they compute.
#pragma once

#include <cstdint>

namespace tomlm {

struct Norm {
  int64_t span;  // Elements that are normalised together.
  float eps;
  bool centred;
  const float *gain, *bias;  // Null for none.
  int64_t period;            // Runs after which the gain and the bias start again.
};

void Normalize(const Norm& norm, const float* x, int64_t runs, float* out);

}  // namespace tomlm
