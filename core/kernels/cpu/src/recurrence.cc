// The columns of a state never mix. So a strip of them, small enough for the nearest cache, takes all of a sequence's
// tokens in turn, and the state is read from memory and written back only once in a step.
#include "recurrence.h"

#include <cmath>

#include "simd.h"
#include "workers.h"

namespace tomlm {
namespace {

constexpr int kStripVectors = 4, kStripsAhead = 2, kRowsAhead = 3;

// One head of one sequence, from `column` on.
struct Strip {
  int64_t first_row, stop_row, head, column;
  float* state;
  const float* next_state;  // That of the task that this thread is likely to take next.
  bool starts_empty;
  const float* decays;  // [row - first_row][key_dim], if each channel has its own.
};

// The decay of each channel in some rows of one head. All of the head's strips share them.
const float* ChannelDecays(const Recurrence& recurrence, int64_t head, int64_t first_row, int64_t stop_row) {
  const int64_t key_dim = recurrence.key_dim;
  thread_local Scratch<float> scratch;
  float* const decays = scratch.Reserve((stop_row - first_row) * key_dim);
  for (int64_t row = first_row; row < stop_row; ++row) {
    const float* logs = recurrence.log_decay + (row * recurrence.heads + head) * key_dim;
    for (int64_t dim = 0; dim < key_dim; dim += kLanes) {
      WriteSome(decays + (row - first_row) * key_dim + dim, Exp(LoadSome(logs + dim, key_dim - dim)), key_dim - dim);
    }
  }
  return decays;
}

// Advances a strip of kCount elements of T, which is a vector, or a float for the columns left over.
template <class T, int kCount, bool kByChannel>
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
      Prefetch(strip.next_state + strip.column * key_dim + dim * kWidth + part * kStep);
    }
  }

  // The state's answer to the next token's key. A channel's decay is folded into that key, and a head's comes later.
  T recalled[kCount] = {};
  const auto decays_of = [&](int64_t row) {
    return kByChannel ? strip.decays + (row - strip.first_row) * key_dim : nullptr;
  };
  const auto key_of = [&](int64_t row) { return recurrence.keys + (row * recurrence.heads + strip.head) * key_dim; };
  for (int64_t dim = 0; recurrence.strength && dim < key_dim; ++dim) {
    const float key = key_of(strip.first_row)[dim] * (kByChannel ? strip.decays[dim] : 1);
    UNROLL for (int part = 0; part < kCount; ++part) recalled[part] += key * Read<T>(state + dim * kWidth + part * kStep);
  }

  for (int64_t row = strip.first_row; row < strip.stop_row; ++row) {
    const int64_t index = row * recurrence.heads + strip.head;
    if (row + kRowsAhead < strip.stop_row) {  // A head's rows lie pages apart, where the core does not foresee them.
      const int64_t ahead = index + kRowsAhead * recurrence.heads;
      Prefetch(recurrence.queries + ahead * key_dim, key_dim * sizeof(float));
      Prefetch(recurrence.keys + ahead * key_dim, key_dim * sizeof(float));
      Prefetch(recurrence.values + ahead * value_dim + strip.column, kWidth * sizeof(float));
      Prefetch(out + ahead * value_dim + strip.column, kWidth * sizeof(float));
    }
    const float head_decay = kByChannel ? 1 : std::exp(recurrence.log_decay[index]);
    T written[kCount], result[kCount] = {};
    UNROLL for (int part = 0; part < kCount; ++part) {
      written[part] = Read<T>(recurrence.values + index * value_dim + strip.column + part * kStep);
      if (recurrence.strength) {
        written[part] = recurrence.strength[index] * (written[part] - head_decay * recalled[part]);
      }
      recalled[part] = T{};
    }
    // One pass updates the state, reads it with the query, and reads it with the next key.
    const float *query = recurrence.queries + index * key_dim, *key = key_of(row);
    const int64_t next_row = std::min(row + 1, strip.stop_row - 1);
    const float *next_key = key_of(next_row), *decays = decays_of(row), *next_decays = decays_of(next_row);
    for (int64_t dim = 0; dim < key_dim; ++dim) {
      const float query_element = query[dim], key_element = key[dim];
      const float decay = kByChannel ? decays[dim] : head_decay;
      const float next_element = kByChannel ? next_key[dim] * next_decays[dim] : next_key[dim];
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

template <bool kByChannel>
void AdvanceHead(const Recurrence& recurrence, Strip strip, float* out) {
  const int64_t value_dim = recurrence.value_dim;
  if (kByChannel) strip.decays = ChannelDecays(recurrence, strip.head, strip.first_row, strip.stop_row);
  while (value_dim - strip.column >= kLanes) {
    const int64_t vectors = std::min<int64_t>((value_dim - strip.column) / kLanes, kStripVectors);
    WithConstant<kStripVectors>(vectors, [&](auto count) {
      Advance<Floats, count, kByChannel>(recurrence, strip, out);
    });
    strip.column += vectors * kLanes;
  }
  for (; strip.column < value_dim; ++strip.column) Advance<float, 1, kByChannel>(recurrence, strip, out);
}

// Advances a strip of one vector, or of the columns left over. An exponential for each element is most of the work.
void ScanStrip(const SelectiveScan& scan, const Strip& strip, float* out) {
  const int64_t key_dim = scan.key_dim, value_dim = scan.value_dim, columns = value_dim - strip.column;
  thread_local Scratch<Floats> scratch;
  Floats *const state = scratch.Reserve(2 * key_dim), *const rates = state + key_dim;
  for (int64_t dim = 0; dim < key_dim; ++dim) {
    const int64_t at = dim * value_dim + strip.column;
    state[dim] = strip.starts_empty ? Floats{} : LoadSome(strip.state + at, columns);
    rates[dim] = Floats{};
    Prefetch(strip.state + at + kStripsAhead * kLanes);
  }
  const float* stored_rates = scan.rates + (strip.head * value_dim + strip.column) * key_dim;
  for (int64_t lane = 0; lane < std::min<int64_t>(columns, kLanes); ++lane) {
    for (int64_t dim = 0; dim < key_dim; ++dim) {
      reinterpret_cast<float*>(rates + dim)[lane] = stored_rates[lane * key_dim + dim];
    }
  }
  for (int64_t row = strip.first_row; row < strip.stop_row; ++row) {
    const int64_t index = row * scan.heads + strip.head, at = index * value_dim + strip.column;
    const float *query = scan.queries + index * key_dim, *key = scan.keys + index * key_dim;
    const Floats step = LoadSome(scan.steps + at, columns), value = LoadSome(scan.values + at, columns);
    Floats result{};
    for (int64_t dim = 0; dim < key_dim; ++dim) {
      state[dim] = Exp(step * rates[dim]) * state[dim] + key[dim] * value;
      result += query[dim] * state[dim];
    }
    WriteSome(out + at, result, columns);
  }
  for (int64_t dim = 0; dim < key_dim; ++dim) {
    WriteSome(strip.state + dim * value_dim + strip.column, state[dim], columns);
  }
}

// Zeroes the padding rows of `out`, and calls `body` on each strip of `width` columns of each live head.
template <class Shape, class Body>
void ForEachStrip(const Shape& shape, int64_t width, const Batch& batch, float* states, float* out, const Body& body) {
  const int64_t heads = shape.heads, value_dim = shape.value_dim, strips = CeilDiv(value_dim, width);
  const int64_t live_rows = batch.offsets[batch.sequences];
  std::fill(out + live_rows * heads * value_dim, out + batch.rows * heads * value_dim, 0.0f);

  // Sequences come last, so that every thread gets its share of a long one.
  const auto state_of = [&](int64_t task) {
    const int64_t page = batch.table[task % batch.sequences], head = task / batch.sequences / strips;
    return states + (page * heads + head) * shape.key_dim * value_dim;
  };
  ParallelFor(heads * strips * batch.sequences, [&](int64_t task) {
    const int64_t sequence = task % batch.sequences, head = task / batch.sequences / strips;
    const int64_t first_row = batch.offsets[sequence], stop_row = batch.offsets[sequence + 1];
    if (first_row == stop_row) return;
    const int64_t column = task / batch.sequences % strips * width;
    const bool is_followed = sequence + 1 < batch.sequences && batch.offsets[sequence + 2] > stop_row;
    const float* next_state = is_followed ? state_of(task + 1) : state_of(task - sequence + batch.sequences);
    const bool starts_empty = batch.lengths[sequence] == stop_row - first_row;
    body(Strip{first_row, stop_row, head, column, state_of(task), next_state, starts_empty, nullptr});
  });
}

}  // namespace

void Recur(const Recurrence& recurrence, const Batch& batch, float* states, float* out) {
  const auto advance = recurrence.decays_by_channel ? AdvanceHead<true> : AdvanceHead<false>;
  ForEachStrip(recurrence, recurrence.value_dim, batch, states, out,
               [&](const Strip& head) { advance(recurrence, head, out); });
}

void Scan(const SelectiveScan& scan, const Batch& batch, float* states, float* out) {
  ForEachStrip(scan, kLanes, batch, states, out, [&](const Strip& strip) { ScanStrip(scan, strip, out); });
}

}  // namespace tomlm
