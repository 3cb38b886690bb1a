// The columns of a state never mix. So a strip of them, small enough for the nearest cache, takes all of a sequence's
// tokens in turn, and the state is read from memory and written back only once in a step.
#include "recurrence.h"

#include <cmath>

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int kStripVectors = 4;

// One head of one sequence, from `column` on.
struct Strip {
  int64_t first_row, stop_row, head, column;
  float* state;
  bool starts_empty;
};

// Advances a strip of kCount elements of T, which is a vector, or a float for the columns left over.
template <class T, int kCount>
void Advance(const Recurrence& recurrence, const Strip& strip, float* out) {
  constexpr int kStep = sizeof(T) / sizeof(float), kWidth = kStep * kCount;
  const int64_t key_dim = recurrence.key_dim, value_dim = recurrence.value_dim;
  float* const stored = strip.state + strip.column;

  // In place, a strip's rows would be a power of two apart, and would share a few of the cache's sets.
  thread_local Scratch<float> scratch;
  float* const state = scratch.Reserve(key_dim * kWidth);
  for (int64_t dim = 0; dim < key_dim; ++dim) {
    UNROLL for (int part = 0; part < kCount; ++part) {
      const T value = strip.starts_empty ? T{} : Read<T>(stored + dim * value_dim + part * kStep);
      Write(state + dim * kWidth + part * kStep, value);
    }
  }

  T recalled[kCount] = {};  // The state's answer to the next token's key.
  const auto key_of = [&](int64_t row) { return recurrence.keys + (row * recurrence.heads + strip.head) * key_dim; };
  for (int64_t dim = 0; recurrence.strength && dim < key_dim; ++dim) {
    const float key = key_of(strip.first_row)[dim];
    UNROLL for (int part = 0; part < kCount; ++part) recalled[part] += key * Read<T>(state + dim * kWidth + part * kStep);
  }

  for (int64_t row = strip.first_row; row < strip.stop_row; ++row) {
    const int64_t index = row * recurrence.heads + strip.head;
    const float decay = std::exp(recurrence.log_decay[index]);
    T written[kCount], result[kCount] = {};
    UNROLL for (int part = 0; part < kCount; ++part) {
      written[part] = Read<T>(recurrence.values + index * value_dim + strip.column + part * kStep);
      if (recurrence.strength) written[part] = recurrence.strength[index] * (written[part] - decay * recalled[part]);
      recalled[part] = T{};
    }
    // One pass updates the state, reads it with the query, and reads it with the next key.
    const float *query = recurrence.queries + index * key_dim, *key = key_of(row);
    const float* next_key = key_of(std::min(row + 1, strip.stop_row - 1));
    for (int64_t dim = 0; dim < key_dim; ++dim) {
      const float query_element = query[dim], key_element = key[dim], next_element = next_key[dim];
      UNROLL for (int part = 0; part < kCount; ++part) {
        float* const place = state + dim * kWidth + part * kStep;
        const T updated = decay * Read<T>(place) + key_element * written[part];
        Write(place, updated);
        result[part] += query_element * updated;
        recalled[part] += next_element * updated;
      }
    }
    UNROLL for (int part = 0; part < kCount; ++part) {
      Write(out + index * value_dim + strip.column + part * kStep, result[part]);
    }
  }

  for (int64_t dim = 0; dim < key_dim; ++dim) {
    std::memcpy(stored + dim * value_dim, state + dim * kWidth, kWidth * sizeof(float));
  }
}

}  // namespace

void Recur(const Recurrence& recurrence, const Batch& batch, float* states, float* out) {
  const int64_t heads = recurrence.heads, value_dim = recurrence.value_dim;
  const int64_t live_rows = batch.offsets[batch.sequences];
  std::fill(out + live_rows * heads * value_dim, out + batch.rows * heads * value_dim, 0.0f);

  // Tasks go head by head, so that every thread gets its share of a long sequence.
  ParallelFor(heads * batch.sequences, [&](int64_t task) {
    const int64_t head = task / batch.sequences, sequence = task % batch.sequences;
    const int64_t first_row = batch.offsets[sequence], stop_row = batch.offsets[sequence + 1];
    if (first_row == stop_row) return;
    float* const state = states + (batch.table[sequence] * heads + head) * recurrence.key_dim * value_dim;
    Strip strip = {first_row, stop_row, head, 0, state, batch.lengths[sequence] == stop_row - first_row};
    while (value_dim - strip.column >= kLanes) {
      const int64_t vectors = std::min<int64_t>((value_dim - strip.column) / kLanes, kStripVectors);
      WithConstant<kStripVectors>(vectors, [&](auto count) { Advance<Floats, count>(recurrence, strip, out); });
      strip.column += vectors * kLanes;
    }
    for (; strip.column < value_dim; ++strip.column) Advance<float, 1>(recurrence, strip, out);
  });
}

}  // namespace tomlm
