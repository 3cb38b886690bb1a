// Finds a sequence's keys and values in the pool.
#pragma once

#include "simd.h"

namespace tomlm {

// One KV head's part of a page.
template <class Entry>
struct Page {
  Entry *values, *keys;
  float *key_scales, *value_scales;  // Null unless the pool is int8.
};

// The pages of one KV head of one sequence. A `page` counts from the start of the sequence.
template <class Entry>
class Pages {
 public:
  Pages(const Attention& attention, const Pool& pool, const Batch& batch, int64_t sequence, int64_t head)
      : attention_(attention), pool_(pool), table_(batch.table + sequence * batch.table_width),
        table_width_(batch.table_width), head_(head) {}

  Page<Entry> operator[](int64_t page) const {
    const int64_t index = table_[page % table_width_] * attention_.kv_heads + head_;
    const int64_t stored_values = attention_.latent ? 0 : attention_.value_dim, parts = attention_.latent ? 1 : 2;
    Entry* values = static_cast<Entry*>(pool_.entries) + index * (stored_values + attention_.key_dim) * kPanel;
    Page<Entry> found = {values, values + stored_values * kPanel, nullptr, nullptr};
    if constexpr (std::is_same_v<Entry, int8_t>) {
      found.key_scales = pool_.scales + index * parts * kPanel;
      found.value_scales = found.key_scales + (parts - 1) * kPanel;
    }
    return found;
  }

 private:
  const Attention& attention_;
  const Pool& pool_;
  const int32_t* table_;
  int64_t table_width_, head_;
};

template <class Body>
void WithEntry(Encoding encoding, const Body& body) {
  switch (encoding) {
    case Encoding::kBfloat16: return body(Bfloat16{});
    case Encoding::kInt8: return body(int8_t{});
    default: return body(float{});
  }
}

}  // namespace tomlm
