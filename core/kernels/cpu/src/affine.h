// Products with a matrix in the affine encoding, which core/formats/affine.py defines.
#pragma once

#include "kernels.h"

namespace tomlm {

// How a matrix stores its scales, offsets or factors. affine_tiling.py has the same list.
enum class Number : int32_t { kAbsent, kFloat16, kBfloat16, kFloat32, kInt8, kE4m3, kZeroPoint };

// A stack of matrices in the order that affine_format.h describes.
struct AffineMatrix {
  const uint8_t* data;
  int64_t experts, outputs, inputs;
  int64_t bits;
  int64_t group;  // 16, or a multiple of 32.
  int64_t block;  // A multiple of both the group and 32.
  int64_t zero;
  Number scales, offsets, factors;
  const uint8_t* table;  // Null, or the value of each of 16 codes, raised by `zero`.
};

// Zero if these kernels can't read such a matrix.
int64_t TiledBytes(const AffineMatrix& matrix);

// These do what their namesakes in kernels.h do.
void Linear(const AffineMatrix& matrix, const float* x, int64_t rows, const int32_t* sizes, bool exact, Result result);
void Embed(const AffineMatrix& matrix, const int32_t* ids, int64_t rows, float* out);

}  // namespace tomlm
