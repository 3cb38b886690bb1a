// The CPU kernels, on raw pointers. They know neither XLA nor any model. core/kernels/xla defines what each computes.
#pragma once

#include <cstdint>

namespace tomlm {

// Outputs in a panel of a matrix, and tokens in a page of the cache: one cache line of float32.
constexpr int kPanel = 16;

enum class Encoding : int32_t { kFloat32, kBfloat16, kInt8, kInt4, kFp8, kFp4 };

// A stack of matrices in the order that tiling.py gives them.
struct Matrix {
  const uint8_t* data;
  Encoding encoding;
  int64_t experts, outputs, inputs, group;
};

int64_t TiledBytes(const Matrix& matrix);

// Where a product goes. With `swiglu`, the first half of the matrix's outputs are gates, each of which scales its
// partner in the second half by silu(gate). The result is then half as wide, and that must be a multiple of 32.
struct Result {
  float* data;
  bool swiglu;

  int64_t Width(int64_t outputs) const { return swiglu ? outputs / 2 : outputs; }
};

// Applies expert 0 to the first `sizes[0]` rows, and so on. Rows left over become zero. Unless `exact`, inputs may be
// rounded to integers to meet integer weights.
void Linear(const Matrix& matrix, const float* x, int64_t rows, const int32_t* sizes, bool exact, Result result);

void Embed(const Matrix& matrix, const int32_t* ids, int64_t rows, float* out);

struct Attention {
  int64_t heads, kv_heads, key_dim, value_dim;
  int64_t window;  // Zero for none.
  bool aligned_window, latent;
  float scale;
  float cap;                    // Zero for none.
  const float *sinks, *slopes;  // Null for none.
  const float* biases;          // For each head, one for each distance from -bias_reach to bias_reach. Null for none.
  int64_t bias_reach;
};

// For each page and KV head, `entries` holds values as [token][dim], unless latent, and then keys as [dim][token].
// For int8, `scales` holds a scale for each key and then, unless latent, for each value.
struct Pool {
  void* entries;
  float* scales;
  Encoding encoding;
};

struct Batch {
  const int32_t *offsets, *lengths, *table;
  int64_t rows, sequences, table_width;
  const int32_t* last_visible;  // For each row, the last slot that it attends to. Null for its own.
};

void Store(const Attention& attention, const Pool& pool, const Batch& batch, const float* keys, const float* values);

void Attend(const Attention& attention, const Pool& pool, const Batch& batch, const float* queries, float* out);

}  // namespace tomlm
