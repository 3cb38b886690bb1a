// Writes new keys and values into their pages.
#include <cmath>

#include "pages.h"
#include "workers.h"

namespace tomlm {
namespace {

void Encode(const float* from, int64_t count, float* to, int64_t stride, float*, int64_t) {
  for (int64_t i = 0; i < count; ++i) to[i * stride] = from[i];
}

void Encode(const float* from, int64_t count, Bfloat16* to, int64_t stride, float*, int64_t) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = Read<uint32_t>(from + i);
    to[i * stride].bits = std::isnan(from[i]) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties to even.
  }
}

void Encode(const float* from, int64_t count, int8_t* to, int64_t stride, float* scales, int64_t slot) {
  int32_t top = 0;  // Compared as integers, a NaN is the largest, and so reaches the scale.
  for (int64_t i = 0; i < count; ++i) top = std::max(top, Read<int32_t>(from + i) & 0x7fffffff);
  const float scale = scales[slot] = std::max(Read<float>(&top), 1e-30f) / 127;
  for (int64_t i = 0; i < count; ++i) to[i * stride] = std::isfinite(scale) ? std::rint(from[i] / scale) : 0;
}

}  // namespace

void Store(const Attention& attention, const Pool& pool, const Batch& batch, const float* keys, const float* values) {
  const int64_t key_dim = attention.key_dim, value_dim = attention.value_dim;
  WithEntry(pool.encoding, [&](auto entry) {
    ParallelFor(batch.offsets[batch.sequences], [&](int64_t row) {
      const int32_t* end = std::upper_bound(batch.offsets, batch.offsets + batch.sequences, row);
      const int64_t sequence = end - batch.offsets - 1, position = batch.lengths[sequence] - (*end - row);
      const int64_t slot = position % kPanel;
      for (int64_t head = 0; head < attention.kv_heads; ++head) {
        const auto page = Pages<decltype(entry)>(attention, pool, batch, sequence, head)[position / kPanel];
        const int64_t index = row * attention.kv_heads + head;
        Encode(keys + index * key_dim, key_dim, page.keys + slot, kPanel, page.key_scales, slot);
        if (attention.latent) continue;
        Encode(values + index * value_dim, value_dim, page.values + slot * value_dim, 1, page.value_scales, slot);
      }
    });
  });
}

}  // namespace tomlm
