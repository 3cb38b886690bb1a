// Sampling and scoring, on raw pointers. core/kernels/xla/sampler.py defines what they compute.
#pragma once

#include <cstdint>

namespace tomlm {

// Rows of `width` logits, of which the first `vocab` can be chosen. Each result ends with `top` tokens and their
// log-probs.
struct Logits {
  const float* data;
  int64_t live, width, vocab, top;
};

// In the order of SETTINGS in core/kernels/sampling.py.
struct Settings {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k, top_logprobs;
  uint32_t seed_low, seed_high, position;
};

struct Edits {
  const uint32_t* allowed;
  const uint16_t* counts;
  const int32_t* biases;
  int64_t most_biases;
};

void Sample(const Logits& logits, const Settings* settings, const Edits& edits, int32_t* out);

void Score(const Logits& logits, const int32_t* candidates, int64_t count, bool wants_top, int32_t* out);

}  // namespace tomlm
