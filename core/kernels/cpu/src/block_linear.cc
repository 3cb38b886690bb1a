// These matrices are not tiled, so each lane holds whichever of an input or an output lies next to another in memory.
#include "block_linear.h"

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

template <class Entry>
class BlockProduct {
 public:
  static void Run(const BlockMatrices& matrices, const float* x, int64_t rows, float* out) {
    const int64_t share = matrices.transposed ? 512 : 32, parts = CeilDiv(matrices.outputs, share);
    ParallelFor(matrices.blocks * parts, [&](int64_t task) {
      const int64_t first = task % parts * share, stop = std::min(first + share, matrices.outputs);
      for (int64_t row = 0; row < rows; row += kRows) {
        const BlockProduct product(matrices, task / parts, row, x, out);
        WithConstant<kRows>(rows - row, [&](auto count) {
          matrices.transposed ? product.AlongOutputs<count>(first, stop) : product.AlongInputs<count>(first, stop);
        });
      }
    });
  }

 private:
  // A tile of sums is kRows by kWide vectors.
  static constexpr int kRows = kRoomy ? 4 : 2, kWide = 4, kInputsOfPass = 16;

  BlockProduct(const BlockMatrices& matrices, int64_t block, int64_t row, const float* x, float* out)
      : outputs_(matrices.outputs), inputs_(matrices.inputs), blocks_(matrices.blocks),
        matrix_(static_cast<const Entry*>(matrices.entries) + block * outputs_ * inputs_),
        x_(x + (row * blocks_ + block) * inputs_), out_(out + (row * blocks_ + block) * outputs_) {}

  // Each sum is the product of a row of `x` and a row of the matrix, and its lanes are added at the end.
  template <int kCount>
  void AlongInputs(int64_t first, int64_t stop) const {
    for (int64_t output = first; output < stop; output += kWide) {
      Floats sums[kCount][kWide] = {};
      const auto add = [&](int64_t at, int64_t lanes) __attribute__((always_inline)) {
        Floats values[kCount];
        UNROLL for (int row = 0; row < kCount; ++row) values[row] = LoadSome(x_ + row * blocks_ * inputs_ + at, lanes);
        UNROLL for (int column = 0; column < kWide; ++column) {
          const Entry* from = matrix_ + std::min(output + column, stop - 1) * inputs_ + at;
          if (kCount < kRows) Prefetch(from + kWide * inputs_);
          const Floats weights = LoadSome(from, lanes);
          UNROLL for (int row = 0; row < kCount; ++row) sums[row][column] += values[row] * weights;
        }
      };
      int64_t at = 0;
      for (; at + kLanes <= inputs_; at += kLanes) add(at, kLanes);
      if (at < inputs_) add(at, inputs_ - at);
      UNROLL for (int row = 0; row < kCount; ++row) {
        UNROLL for (int column = 0; column < kWide; ++column) {
          if (output + column < stop) out_[row * blocks_ * outputs_ + output + column] = SumOf(sums[row][column]);
        }
      }
    }
  }

  // Each pass adds a few rows of the matrix to the results, so that the matrix is read in order.
  template <int kCount>
  void AlongOutputs(int64_t first, int64_t stop) const {
    for (int64_t input = 0; input < inputs_; input += kInputsOfPass) {
      int64_t at = first;
      for (; at + kWide * kLanes <= stop; at += kWide * kLanes) AddPass<kCount, kWide>(input, at, kLanes);
      for (; at < stop; at += kLanes) AddPass<kCount, 1>(input, at, stop - at);
    }
  }

  template <int kCount, int kVectors>
  INLINE void AddPass(int64_t first_input, int64_t output, int64_t lanes) const {
    const auto place = [&](int row, int part) { return out_ + row * blocks_ * outputs_ + output + part * kLanes; };
    Floats sums[kCount][kVectors];
    UNROLL for (int row = 0; row < kCount; ++row) {
      UNROLL for (int part = 0; part < kVectors; ++part) {
        sums[row][part] = first_input ? LoadSome(place(row, part), lanes) : Floats{};
      }
    }
    for (int64_t input = first_input; input < std::min(first_input + kInputsOfPass, inputs_); ++input) {
      UNROLL for (int part = 0; part < kVectors; ++part) {
        const Entry* from = matrix_ + input * outputs_ + output + part * kLanes;
        if (kCount < kRows) Prefetch(from + kInputsOfPass * outputs_);
        const Floats weights = LoadSome(from, lanes);
        UNROLL for (int row = 0; row < kCount; ++row) sums[row][part] += x_[row * blocks_ * inputs_ + input] * weights;
      }
    }
    UNROLL for (int row = 0; row < kCount; ++row) {
      UNROLL for (int part = 0; part < kVectors; ++part) WriteSome(place(row, part), sums[row][part], lanes);
    }
  }

  const int64_t outputs_, inputs_, blocks_;
  const Entry* const matrix_;
  const float* const x_;
  float* const out_;
};

}  // namespace

void BlockLinear(const BlockMatrices& matrices, const float* x, int64_t rows, int64_t live, float* out) {
  const int64_t width = matrices.blocks * matrices.outputs;
  std::fill(out + live * width, out + rows * width, 0.0f);
  const auto run = matrices.encoding == Encoding::kBfloat16 ? BlockProduct<Bfloat16>::Run : BlockProduct<float>::Run;
  run(matrices, x, live, out);
}

}  // namespace tomlm
