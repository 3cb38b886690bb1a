// What XLA and library.py call. Shapes are right by construction in Python. Indices are data, and are checked here.
#include <algorithm>
#include <new>

#include "affine.h"
#include "block_linear.h"
#include "convolution.h"
#include "expert_cache.h"
#include "kernels.h"
#include "norm.h"
#include "recurrence.h"
#include "rows.h"
#include "sampler.h"
#include "selection.h"
#include "workers.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace tomlm {
namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;

const uint8_t* BytesOf(const ffi::AnyBuffer& buffer) { return static_cast<const uint8_t*>(buffer.untyped_data()); }

ffi::Error WrongTiling() { return ffi::Error::InvalidArgument("tomlm: the matrix was not tiled for these kernels"); }

template <class Weights>
ffi::Error Multiply(const Weights& matrix, Floats x, ffi::AnyBuffer tiles, Ints sizes, ffi::Result<Floats> out,
                    bool exact, bool swiglu) {
  if (TiledBytes(matrix) != int64_t(tiles.size_bytes())) return WrongTiling();
  const int64_t expert_bytes = tiles.size_bytes() / matrix.experts;
  InWaves(matrix.data, expert_bytes, matrix.experts, sizes.typed_data(), x.dimensions()[0], [&](const Wave& wave) {
    Weights part = matrix;
    part.data += wave.first_expert * expert_bytes;
    part.experts = wave.experts;
    Linear(part, x.typed_data() + wave.first_row * matrix.inputs, wave.rows, sizes.typed_data() + wave.first_expert,
           exact, {out->typed_data() + wave.first_row * out->dimensions()[1], swiglu});
  });
  return ffi::Error::Success();
}

template <class Weights>
ffi::Error LookUpRows(const Weights& matrix, ffi::AnyBuffer tiles, Ints ids, ffi::Result<Floats> out) {
  if (TiledBytes(matrix) != int64_t(tiles.size_bytes())) return WrongTiling();
  Embed(matrix, ids.typed_data(), ids.element_count(), out->typed_data());
  return ffi::Error::Success();
}

int64_t OutputsBehind(ffi::Result<Floats> out, bool swiglu) { return out->dimensions()[1] * (swiglu ? 2 : 1); }

template <bool kSwiglu>
ffi::Error LinearCall(Floats x, ffi::AnyBuffer tiles, Ints sizes, ffi::Result<Floats> out, int64_t encoding,
                      int64_t group, bool exact) {
  const Matrix matrix = {BytesOf(tiles), Encoding(encoding), int64_t(sizes.element_count()),
                         OutputsBehind(out, kSwiglu), x.dimensions()[1], group};
  return Multiply(matrix, x, tiles, sizes, out, exact, kSwiglu);
}

ffi::Error EmbedCall(ffi::AnyBuffer tiles, Ints ids, ffi::Result<Floats> out, int64_t encoding, int64_t group,
                     int64_t outputs) {
  const Matrix matrix = {BytesOf(tiles), Encoding(encoding), 1, outputs, out->dimensions()[1], group};
  return LookUpRows(matrix, tiles, ids, out);
}

// `form` holds the fields of an `AffineMatrix` from `bits` to `factors`, and then any table.
AffineMatrix AffineOf(const ffi::AnyBuffer& tiles, int64_t experts, int64_t outputs, int64_t inputs,
                      ffi::Span<const int32_t> form) {
  constexpr size_t kFields = 7, kTableWords = 4;
  if (form.size() != kFields && form.size() != kFields + kTableWords) return {};
  const auto* table = form.size() > kFields ? reinterpret_cast<const uint8_t*>(&form[kFields]) : nullptr;
  return {BytesOf(tiles), experts, outputs, inputs, form[0], form[1], form[2], form[3], Number(form[4]),
          Number(form[5]), Number(form[6]), table};
}

template <bool kSwiglu>
ffi::Error AffineLinearCall(Floats x, ffi::AnyBuffer tiles, Ints sizes, ffi::Result<Floats> out,
                            ffi::Span<const int32_t> form, bool exact) {
  const int64_t outputs = OutputsBehind(out, kSwiglu);
  const AffineMatrix matrix = AffineOf(tiles, sizes.element_count(), outputs, x.dimensions()[1], form);
  return Multiply(matrix, x, tiles, sizes, out, exact, kSwiglu);
}

ffi::Error AffineEmbedCall(ffi::AnyBuffer tiles, Ints ids, ffi::Result<Floats> out, ffi::Span<const int32_t> form,
                           int64_t outputs) {
  return LookUpRows(AffineOf(tiles, 1, outputs, out->dimensions()[1], form), tiles, ids, out);
}

bool IsValid(const Batch& batch, int64_t pages) {
  if (batch.offsets[0] != 0 || batch.offsets[batch.sequences] > batch.rows) return false;
  for (int64_t sequence = 0; sequence < batch.sequences; ++sequence) {
    const int64_t tokens = int64_t{batch.offsets[sequence + 1]} - batch.offsets[sequence];
    if (tokens == 0) continue;
    const int64_t length = batch.lengths[sequence];
    if (tokens < 0 || tokens > length) return false;
    const int32_t* table = batch.table + sequence * batch.table_width;
    const int64_t used = std::min((length + kPanel - 1) / kPanel, batch.table_width);
    if (std::any_of(table, table + used, [&](int32_t page) { return page < 0 || page >= pages; })) return false;
  }
  return true;
}

ffi::Error WrongBatch() { return ffi::Error::InvalidArgument("tomlm: a step names rows or pages that don't exist"); }

// An operand that a layer lacks is passed empty.
const float* OrNull(const Floats& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// The pool's arrays are the last arguments. When there are keys to store, they are also the last results, in place.
// `position_bias` holds a slope for each head, or a row of biases by distance.
ffi::Error StoreAndAttend(Floats queries, Floats keys, Floats values, Floats sinks, Floats position_bias, Ints offsets,
                          Ints lengths, Ints table, const int32_t* last_visible, ffi::RemainingArgs arrays,
                          ffi::Result<Floats> out, int64_t encoding, int64_t window, bool aligned_window, bool latent,
                          float scale, float cap) {
  const bool is_table = position_bias.dimensions().size() == 2;
  const ffi::AnyBuffer entries = *arrays.get<ffi::AnyBuffer>(0);
  const Pool pool = {entries.untyped_data(), arrays.size() > 1 ? arrays.get<Floats>(1)->typed_data() : nullptr,
                     Encoding(encoding)};
  const Attention attention = {queries.dimensions()[1], entries.dimensions()[1], queries.dimensions()[2],
                               out->dimensions()[2], window, aligned_window, latent, scale, cap, OrNull(sinks),
                               is_table ? nullptr : OrNull(position_bias), is_table ? OrNull(position_bias) : nullptr,
                               is_table ? position_bias.dimensions()[1] / 2 : 0};
  const Batch batch = {offsets.typed_data(), lengths.typed_data(), table.typed_data(), queries.dimensions()[0],
                       table.dimensions()[0], table.dimensions()[1], last_visible};
  if (!IsValid(batch, entries.dimensions()[0])) return WrongBatch();
  if (OrNull(keys)) Store(attention, pool, batch, keys.typed_data(), OrNull(values));
  Attend(attention, pool, batch, queries.typed_data(), out->typed_data());
  return ffi::Error::Success();
}

ffi::Error AttendMaskedCall(Floats queries, Floats keys, Floats values, Floats sinks, Floats position_bias,
                            Ints offsets, Ints lengths, Ints table, Ints last_visible, ffi::RemainingArgs arrays,
                            ffi::Result<Floats> out, ffi::RemainingRets, int64_t encoding, int64_t window,
                            bool aligned_window, bool latent, float scale, float cap) {
  return StoreAndAttend(queries, keys, values, sinks, position_bias, offsets, lengths, table, last_visible.typed_data(),
                        arrays, out, encoding, window, aligned_window, latent, scale, cap);
}

// Causal attention, as artifacts of format 1 call it.
ffi::Error AttendCall(Floats queries, Floats keys, Floats values, Floats sinks, Floats slopes, Ints offsets,
                      Ints lengths, Ints table, ffi::RemainingArgs arrays, ffi::Result<Floats> out, ffi::RemainingRets,
                      int64_t encoding, int64_t window, bool aligned_window, bool latent, float scale, float cap) {
  return StoreAndAttend(queries, keys, values, sinks, slopes, offsets, lengths, table, nullptr, arrays, out, encoding,
                        window, aligned_window, latent, scale, cap);
}

// The states are updated in place.
ffi::Error RecurCall(Floats queries, Floats keys, Floats values, Floats log_decay, Floats strength, Ints offsets,
                     Ints lengths, Ints pages, Floats, ffi::Result<Floats> out, ffi::Result<Floats> states) {
  const auto shape = states->dimensions();
  const Recurrence recurrence = {shape[1], shape[2], shape[3], queries.typed_data(), keys.typed_data(),
                                 values.typed_data(), log_decay.typed_data(), OrNull(strength),
                                 log_decay.dimensions().size() == 3};
  const Batch batch = {offsets.typed_data(), lengths.typed_data(), pages.typed_data(), queries.dimensions()[0],
                       pages.dimensions()[0], 1};
  if (!IsValid(batch, shape[0])) return WrongBatch();
  Recur(recurrence, batch, states->typed_data(), out->typed_data());
  return ffi::Error::Success();
}

ffi::Error SelectiveScanCall(Floats queries, Floats keys, Floats values, Floats steps, Floats rates, Ints offsets,
                             Ints lengths, Ints pages, Floats, ffi::Result<Floats> out, ffi::Result<Floats> states) {
  const auto shape = states->dimensions();
  const SelectiveScan scan = {shape[1], shape[2], shape[3], queries.typed_data(), keys.typed_data(),
                              values.typed_data(), steps.typed_data(), rates.typed_data()};
  const Batch batch = {offsets.typed_data(), lengths.typed_data(), pages.typed_data(), queries.dimensions()[0],
                       pages.dimensions()[0], 1};
  if (!IsValid(batch, shape[0])) return WrongBatch();
  Scan(scan, batch, states->typed_data(), out->typed_data());
  return ffi::Error::Success();
}

// The tails are updated in place.
ffi::Error ConvolveCall(Floats x, Floats weights, Ints offsets, Ints lengths, Ints pages, Floats,
                        ffi::Result<Floats> out, ffi::Result<Floats> tails, int64_t gap) {
  const auto shape = tails->dimensions();
  const Batch batch = {offsets.typed_data(), lengths.typed_data(), pages.typed_data(), x.dimensions()[0],
                       pages.dimensions()[0], 1};
  if (!IsValid(batch, shape[0])) return WrongBatch();
  Convolve({shape[2], weights.dimensions()[1], gap, shape[1], weights.typed_data()}, batch, x.typed_data(),
           tails->typed_data(), out->typed_data());
  return ffi::Error::Success();
}

// `vmap` puts its axes before each operand's own. Those of `x` are only more runs.
ffi::Error NormCall(Floats x, Floats gain, Floats bias, ffi::Result<Floats> out, float eps, bool centred) {
  const auto is_mapped = [](const Floats& row) { return int64_t(row.element_count()) != row.dimensions().back(); };
  if (is_mapped(gain) || is_mapped(bias)) return ffi::Error::InvalidArgument("tomlm: a norm takes one gain and bias");
  const int64_t span = x.dimensions().back(), size = std::max(gain.element_count(), bias.element_count());
  Normalize({span, eps, centred, OrNull(gain), OrNull(bias), std::max<int64_t>(size / span, 1)}, x.typed_data(),
            x.element_count() / span, out->typed_data());
  return ffi::Error::Success();
}

// The shortlists are updated in place.
ffi::Error KeepBestCall(Floats, Ints, Floats scores, Ints first, ffi::Result<Floats> best, ffi::Result<Ints> numbers) {
  const int64_t count = best->dimensions().back(), rows = best->element_count() / count;
  KeepBest({best->typed_data(), numbers->typed_data(), rows, count}, scores.typed_data(), scores.dimensions().back(),
           first.typed_data()[0]);
  return ffi::Error::Success();
}

Encoding EncodingOf(const ffi::AnyBuffer& entries) {
  if (entries.element_type() == ffi::U16 || entries.element_type() == ffi::BF16) return Encoding::kBfloat16;
  return entries.element_type() == ffi::S8 ? Encoding::kInt8 : Encoding::kFloat32;
}

ffi::Error BlockLinearCall(Floats x, ffi::AnyBuffer matrices, Ints live, ffi::Result<Floats> out, bool transposed) {
  const auto shape = x.dimensions();
  BlockLinear({matrices.untyped_data(), EncodingOf(matrices), shape[1], out->dimensions()[2], shape[2], transposed},
              x.typed_data(), shape[0], std::clamp<int64_t>(live.typed_data()[0], 0, shape[0]), out->typed_data());
  return ffi::Error::Success();
}

// Two levels of `vmap` put their axes, of queries and of keys, before each operand's own. One that an operand lacks has
// the size 1.
ffi::Error KeyProductsCall(Floats queries, Ints sequences, Ints slots, Ints table, ffi::AnyBuffer entries,
                           ffi::Result<Floats> out, int64_t every) {
  const auto from_end = [](const auto& buffer, int axis) { return *(buffer.dimensions().end() - axis); };
  const int64_t width = from_end(entries, 1), vectors = from_end(*out, 1), keys = from_end(*out, 2);
  const auto stride = [](const auto& buffer, int64_t size) {
    return int64_t(buffer.element_count()) == size ? 0 : size;
  };
  const KeyProducts products = {int64_t(out->element_count()) / keys / vectors, keys, vectors, queries.typed_data(),
                                sequences.typed_data(), slots.typed_data(), stride(queries, vectors * width),
                                stride(sequences, 1), stride(slots, keys)};
  const RowPool pool = {entries.untyped_data(), nullptr, EncodingOf(entries), from_end(entries, 3),
                        from_end(entries, 2), 1, width, every};
  const Batch batch = {nullptr, nullptr, table.typed_data(), 0, from_end(table, 2), from_end(table, 1)};
  MultiplyKeys(products, pool, batch, out->typed_data());
  return ffi::Error::Success();
}

ffi::Error KeepBestIndexedCall(Floats queries, Floats weights, Ints offsets, Ints lengths, Ints table,
                               ffi::AnyBuffer entries, ffi::Result<Floats> best, ffi::Result<Ints> numbers,
                               int64_t every, float open_score) {
  const auto shape = entries.dimensions();
  const RowPool keys = {entries.untyped_data(), nullptr, EncodingOf(entries), shape[0], shape[1], 1, shape[2], every};
  const Batch batch = {offsets.typed_data(), lengths.typed_data(), table.typed_data(), queries.dimensions()[0],
                       table.dimensions()[0], table.dimensions()[1]};
  if (!IsValid(batch, keys.pages)) return WrongBatch();
  KeepBestIndexed({best->typed_data(), numbers->typed_data(), batch.rows, best->dimensions().back()},
                  {queries.dimensions()[1], queries.typed_data(), weights.typed_data(), keys}, batch, open_score);
  return ffi::Error::Success();
}

// The last arguments are the arrays of the keys' pool, and then unless latent those of the values'.
ffi::Error AttendRowsCall(Floats queries, Floats sinks, Ints picks, Ints offsets, Ints lengths, Ints table,
                          ffi::RemainingArgs arrays, ffi::Result<Floats> out, ffi::Result<Floats> logsums,
                          int64_t spans, int64_t every, int64_t window, bool aligned_window, bool latent, float scale,
                          float cap) {
  const auto pool_at = [&](size_t index) {
    const ffi::AnyBuffer entries = *arrays.get<ffi::AnyBuffer>(index);
    const Encoding encoding = EncodingOf(entries);
    const float* scales = encoding == Encoding::kInt8 ? arrays.get<Floats>(index + 1)->typed_data() : nullptr;
    const auto shape = entries.dimensions();
    return RowPool{entries.untyped_data(), scales, encoding, shape[0], shape[1], shape[2], shape[3], every};
  };
  const RowPool keys = pool_at(0), values = latent ? keys : pool_at(arrays.size() / 2);
  const Attention shape = {queries.dimensions()[1], keys.heads, keys.width, out->dimensions()[2], window,
                           aligned_window, latent, scale, cap, OrNull(sinks)};
  const RowAttention attention = {shape, keys, values, picks.element_count() ? picks.typed_data() : nullptr,
                                  picks.dimensions()[1], picks.dimensions()[2], spans};
  const Batch batch = {offsets.typed_data(), lengths.typed_data(), table.typed_data(), queries.dimensions()[0],
                       table.dimensions()[0], table.dimensions()[1]};
  if (!IsValid(batch, keys.pages)) return WrongBatch();
  AttendRows(attention, batch, queries.typed_data(), out->typed_data(), logsums->typed_data());
  return ffi::Error::Success();
}

Logits LiveLogits(const Floats& logits, const Ints& live, int64_t vocab, int64_t top) {
  const int64_t rows = std::clamp<int64_t>(live.typed_data()[0], 0, logits.dimensions()[0]);
  return {logits.typed_data(), rows, logits.dimensions()[1], vocab, top};
}

ffi::Error SampleCall(Floats logits, Ints settings, ffi::Buffer<ffi::U32> allowed, ffi::Buffer<ffi::U16> counts,
                      Ints biases, Ints live, ffi::Result<Ints> out, int64_t top) {
  std::fill_n(out->typed_data(), out->element_count(), 0);
  const Edits edits = {allowed.typed_data(), counts.typed_data(), biases.typed_data(), biases.dimensions()[2]};
  Sample(LiveLogits(logits, live, counts.dimensions()[1], top), static_cast<const Settings*>(settings.untyped_data()),
         edits, out->typed_data());
  return ffi::Error::Success();
}

ffi::Error ScoreCall(Floats logits, Ints candidates, ffi::Buffer<ffi::PRED> wants_top, Ints live, ffi::Result<Ints> out,
                     int64_t vocab, int64_t top) {
  std::fill_n(out->typed_data(), out->element_count(), 0);
  Score(LiveLogits(logits, live, vocab, top), candidates.typed_data(), candidates.dimensions()[1],
        wants_top.typed_data()[0], out->typed_data());
  return ffi::Error::Success();
}

// XLA catches no exception, so one that left a handler would end the process.
template <auto kCall>
constexpr auto kGuarded = [](auto... arguments) -> ffi::Error {
  try {
    return kCall(arguments...);
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "tomlm: a kernel is out of memory"};
  }
};

}  // namespace
}  // namespace tomlm

using tomlm::Floats, tomlm::Ints;

#define HANDLER(name, call, binding) XLA_FFI_DEFINE_HANDLER_SYMBOL(name, tomlm::kGuarded<tomlm::call>, binding)

#pragma GCC visibility push(default)

HANDLER(tomlm_linear, LinearCall<false>,
        ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>().Attr<int64_t>("encoding")
            .Attr<int64_t>("group").Attr<bool>("exact"));

HANDLER(tomlm_swiglu, LinearCall<true>,
        ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>().Attr<int64_t>("encoding")
            .Attr<int64_t>("group").Attr<bool>("exact"));

HANDLER(tomlm_embed, EmbedCall,
        ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>().Attr<int64_t>("encoding")
            .Attr<int64_t>("group").Attr<int64_t>("outputs"));

HANDLER(tomlm_affine_linear, AffineLinearCall<false>,
        ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>()
            .Attr<ffi::Span<const int32_t>>("form").Attr<bool>("exact"));

HANDLER(tomlm_affine_swiglu, AffineLinearCall<true>,
        ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>()
            .Attr<ffi::Span<const int32_t>>("form").Attr<bool>("exact"));

HANDLER(tomlm_affine_embed, AffineEmbedCall,
        ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>().Attr<ffi::Span<const int32_t>>("form")
            .Attr<int64_t>("outputs"));

HANDLER(tomlm_attend, AttendCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
            .Arg<Ints>().RemainingArgs().Ret<Floats>().RemainingRets().Attr<int64_t>("encoding")
            .Attr<int64_t>("window").Attr<bool>("aligned_window").Attr<bool>("latent").Attr<float>("scale")
            .Attr<float>("cap"));

HANDLER(tomlm_attend_masked, AttendMaskedCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
            .Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Floats>().RemainingRets().Attr<int64_t>("encoding")
            .Attr<int64_t>("window").Attr<bool>("aligned_window").Attr<bool>("latent").Attr<float>("scale")
            .Attr<float>("cap"));

HANDLER(tomlm_recur, RecurCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
            .Arg<Ints>().Arg<Floats>().Ret<Floats>().Ret<Floats>());

HANDLER(tomlm_selective_scan, SelectiveScanCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>()
            .Arg<Ints>().Arg<Floats>().Ret<Floats>().Ret<Floats>());

HANDLER(tomlm_convolve, ConvolveCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Floats>().Ret<Floats>()
            .Ret<Floats>().Attr<int64_t>("gap"));

HANDLER(tomlm_block_linear, BlockLinearCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>().Attr<bool>("transposed"));

HANDLER(tomlm_norm, NormCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<float>("eps")
            .Attr<bool>("centred"));

HANDLER(tomlm_keep_best, KeepBestCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Floats>().Arg<Ints>().Ret<Floats>().Ret<Ints>());

HANDLER(tomlm_keep_best_indexed, KeepBestIndexedCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<ffi::AnyBuffer>()
            .Ret<Floats>().Ret<Ints>().Attr<int64_t>("every").Attr<float>("open_score"));

HANDLER(tomlm_key_products, KeyProductsCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<ffi::AnyBuffer>().Ret<Floats>()
            .Attr<int64_t>("every"));

HANDLER(tomlm_attend_rows, AttendRowsCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().RemainingArgs()
            .Ret<Floats>().Ret<Floats>().Attr<int64_t>("spans").Attr<int64_t>("every").Attr<int64_t>("window")
            .Attr<bool>("aligned_window").Attr<bool>("latent").Attr<float>("scale").Attr<float>("cap"));

HANDLER(tomlm_sample, SampleCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<ffi::Buffer<ffi::U32>>().Arg<ffi::Buffer<ffi::U16>>()
            .Arg<Ints>().Arg<Ints>().Ret<Ints>().Attr<int64_t>("top"));

HANDLER(tomlm_score, ScoreCall,
        ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<ffi::Buffer<ffi::PRED>>().Arg<Ints>().Ret<Ints>()
            .Attr<int64_t>("vocab").Attr<int64_t>("top"));

extern "C" void tomlm_set_threads(int threads) { tomlm::SetThreads(threads); }

extern "C" void tomlm_watch_experts(const uint8_t* mapping, int64_t bytes, int64_t budget) {
  tomlm::WatchExperts(mapping, bytes, budget);
}

extern "C" void tomlm_forget_experts(const uint8_t* mapping) { tomlm::ForgetExperts(mapping); }

#pragma GCC visibility pop
