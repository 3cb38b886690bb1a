// Runs the kernels on random odd shapes from two threads at once, for the sanitizers to watch. Every buffer has exactly
// the size that Python would give it. Each call is made twice, and must give the same bits however it was shared out.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "affine.h"
#include "block_linear.h"
#include "convolution.h"
#include "kernels.h"
#include "norm.h"
#include "recurrence.h"
#include "rows.h"
#include "sampler.h"
#include "selection.h"
#include "workers.h"

using namespace tomlm;

struct Stress {
  std::mt19937 random;

  int Between(int low, int high) { return low + random() % (high - low + 1); }

  std::vector<float> Floats(int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = Between(-1000, 1000) / 500.0f;
    return values;
  }

  template <class Call>
  void Twice(int64_t count, const Call& call) {
    std::vector<float> first(count, 1), second(count, 2);
    call(first.data());
    call(second.data());
    if (std::memcmp(first.data(), second.data(), count * sizeof(float)) == 0) return;
    std::puts("two equal calls gave different results");
    std::exit(1);
  }

  void Matrices() {
    Matrix matrix = {nullptr, Encoding(Between(0, 5)), Between(1, 4), Between(1, 150), Between(1, 100), 32};
    if (Between(0, 3) == 0) matrix.outputs = 64 * Between(1, 2);  // These get a gate.
    if (Between(0, 19) == 0) matrix.inputs += 2000;                // Some of these take two slabs.
    if (matrix.encoding <= Encoding::kBfloat16) matrix.group = matrix.inputs;
    if (matrix.encoding == Encoding::kFp8) matrix.group = Between(1, 40);
    Multiply(matrix);
    const int64_t bits = Between(2, 8), group = std::max<int64_t>(32 * Between(0, 3), 16), block = 2 * group;
    const Number scales = Number(Between(1, 5)), offsets = Between(0, 1) ? scales : Number(6 * Between(0, 1));
    const uint8_t table[16] = {0, 255, 7};
    Multiply(AffineMatrix{nullptr, matrix.experts, matrix.outputs, matrix.inputs, bits, group, block, 1, scales,
                          offsets, Number(Between(0, 3)), bits == 4 && Between(0, 1) ? table : nullptr});
  }

  template <class Weights>
  void Multiply(Weights matrix) {
    std::vector<uint8_t> tiles(TiledBytes(matrix));
    for (uint8_t& byte : tiles) byte = Between(32, 63);
    matrix.data = tiles.data();
    const int tallest = Between(0, 9) ? 9 : 60, rows = Between(1, 2 * tallest);  // Tall bands unpack their weights.
    const bool exact = Between(0, 1);
    std::vector<int32_t> sizes(matrix.experts), ids(rows);
    for (int32_t& size : sizes) size = Between(-1, tallest);  // They may claim more rows than there are.
    for (int32_t& id : ids) id = Between(-1, matrix.outputs);
    auto x = Floats(rows * matrix.inputs);
    for (float& input : x) input *= Between(0, 19) ? 1 : 50;  // Outliers have a path of their own.
    const bool swiglu = matrix.outputs % 64 == 0;
    Twice(rows * matrix.outputs / (swiglu ? 2 : 1),
          [&](float* out) { Linear(matrix, x.data(), rows, sizes.data(), exact, {out, swiglu}); });
    Twice(rows * matrix.inputs, [&](float* out) { Embed(matrix, ids.data(), rows, out); });
  }

  void Attentions() {
    Attention shape = {0, Between(1, 3), Between(1, 24), 0, Between(0, 1) * Between(1, 600)};
    shape.heads = shape.kv_heads * Between(1, 7);
    shape.aligned_window = Between(0, 1);
    shape.latent = Between(0, 1);
    shape.value_dim = Between(1, shape.latent ? shape.key_dim : 56);
    shape.scale = 0.3f;
    shape.cap = Between(0, 1) * 5;
    const auto extras = Floats(shape.heads);
    shape.sinks = Between(0, 1) ? extras.data() : nullptr;
    shape.slopes = Between(0, 1) ? extras.data() : nullptr;

    const int sequences = Between(1, 3), longest = Between(0, 3) ? 60 : 600, width = longest / kPanel + 1;
    std::vector<int32_t> offsets(sequences + 1), lengths(sequences), table(sequences * width);
    std::iota(table.rbegin(), table.rend(), 0);
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const int tokens = Between(0, 1) ? 1 : Between(0, longest == 60 ? 20 : 2);
      offsets[sequence + 1] = offsets[sequence] + tokens;
      lengths[sequence] = Between(tokens, longest);
    }
    const int rows = offsets.back() + Between(1, 2), kind = Between(0, 2);
    const Batch batch = {offsets.data(), lengths.data(), table.data(), rows, sequences, width};
    const int64_t slots = table.size() * shape.kv_heads * kPanel;
    std::vector<uint8_t> entries(slots * (shape.key_dim + (shape.latent ? 0 : shape.value_dim)) * (4 >> kind), 0x3c);
    std::vector<float> scales(kind == 2 ? slots * (shape.latent ? 1 : 2) : 0, 0.01f);
    const Pool pool = {entries.data(), scales.data(), Encoding(kind)};
    const auto queries = Floats(rows * shape.heads * shape.key_dim);
    const auto keys = Floats(rows * shape.kv_heads * shape.key_dim);
    const auto values = Floats(shape.latent ? 0 : rows * shape.kv_heads * shape.value_dim);
    Twice(rows * shape.heads * shape.value_dim, [&](float* out) {
      Store(shape, pool, batch, keys.data(), values.data());
      Attend(shape, pool, batch, queries.data(), out);
    });
  }

  void Recurrences() {
    const int heads = Between(1, 3), key_dim = Between(1, 9), value_dim = Between(1, 90), sequences = Between(1, 4);
    std::vector<int32_t> offsets = {0}, lengths, pages(sequences);
    std::iota(pages.rbegin(), pages.rend(), 0);
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const int tokens = Between(0, 4);
      offsets.push_back(offsets.back() + tokens);
      lengths.push_back(tokens + Between(0, 1));
    }
    const int rows = offsets.back() + Between(0, 2);
    const auto queries = Floats(rows * heads * key_dim), keys = Floats(rows * heads * key_dim);
    const auto values = Floats(rows * heads * value_dim), gates = Floats(rows * heads);
    const Recurrence recurrence = {heads, key_dim, value_dim, queries.data(), keys.data(), values.data(), gates.data(),
                                   Between(0, 1) ? gates.data() : nullptr};
    Recurrence by_channel = recurrence;
    by_channel.log_decay = keys.data(), by_channel.decays_by_channel = true;
    std::vector<float> states = Floats(sequences * heads * key_dim * value_dim), out(values.size());
    const Batch batch = {offsets.data(), lengths.data(), pages.data(), rows, sequences, 1};
    Recur(Between(0, 1) ? recurrence : by_channel, batch, states.data(), out.data());
    const auto rates = Floats(heads * key_dim * value_dim);
    Scan({heads, key_dim, value_dim, queries.data(), keys.data(), values.data(), values.data(), rates.data()}, batch,
         states.data(), out.data());
    const int channels = heads * value_dim, taps = Between(1, 4), gap = Between(1, 2), ring_rows = taps * gap;
    std::vector<float> tails = Floats(sequences * ring_rows * channels);
    Convolve({channels, taps, gap, ring_rows, Floats(channels * taps).data()}, batch, values.data(), tails.data(),
             out.data());
  }

  void Blocks() {
    const int blocks = Between(1, 3), outputs = Between(1, 90), inputs = Between(1, 40), rows = Between(1, 6);
    const auto entries = Floats(blocks * outputs * inputs), x = Floats(rows * blocks * inputs);
    const BlockMatrices matrices = {entries.data(), Encoding::kFloat32, blocks, outputs, inputs, Between(0, 1) == 1};
    const int live = Between(0, rows);
    Twice(rows * blocks * outputs, [&](float* out) { BlockLinear(matrices, x.data(), rows, live, out); });
  }

  void Norms() {
    const int span = Between(1, 70), period = Between(1, 3), runs = period * Between(1, 99);
    const auto x = Floats(runs * span), weights = Floats(period * span);
    const auto maybe = [&] { return Between(0, 1) ? weights.data() : nullptr; };
    const Norm norm = {span, 1e-5f, Between(0, 1) == 1, maybe(), maybe(), period};
    Twice(runs * span, [&](float* out) { Normalize(norm, x.data(), runs, out); });
  }

  // The other caller's loops must go on as if nothing had happened.
  void Shortage() {
    try {
      ParallelFor(9, [failing = Between(0, 8)](int64_t task) {
        if (task == failing) throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      return;
    }
    std::puts("a task's lack of memory did not reach its caller");
    std::exit(1);
  }

  void Selections() {
    const int rows = Between(1, 4), count = Between(1, 40), offered = Between(1, 50);
    std::vector<float> best(rows * count, -INFINITY);
    std::vector<int32_t> numbers(best.size());
    for (int turn = 0; turn < 3; ++turn) {
      KeepBest({best.data(), numbers.data(), rows, count}, Floats(rows * offered).data(), offered, turn * offered);
    }
  }

  void SparseReads() {
    const int heads = Between(1, 20), width = Between(1, 40), every = Between(1, 20), picks = Between(0, 90);
    const int tokens = Between(1, 3), pages = 4, page_rows = (kPanel + every - 1) / every, spans = Between(1, 3);
    const std::vector<int32_t> offsets = {0, tokens}, lengths = {Between(tokens, pages * kPanel)}, table = {2, 0, 3, 1};
    const Batch batch = {offsets.data(), lengths.data(), table.data(), tokens, 1, pages};
    const auto entries = Floats(pages * page_rows * width), queries = Floats(tokens * heads * width);
    const RowPool pool = {entries.data(), nullptr, Encoding::kFloat32, pages, page_rows, 1, width, every};
    std::vector<int32_t> slots(tokens * picks);
    for (int32_t& slot : slots) slot = Between(0, 100) - 10;

    const Attention shape = {heads, 1, width, width, Between(0, 9), false, Between(0, 1) == 1, 1.0f, 0.0f};
    std::vector<float> out(queries.size()), logsums(tokens * heads), products(slots.size() * heads);
    AttendRows({shape, pool, pool, picks ? slots.data() : nullptr, 1, picks, spans}, batch, queries.data(), out.data(),
               logsums.data());
    MultiplyKeys({tokens, picks, heads, queries.data(), offsets.data(), slots.data(), heads * width, 0, picks}, pool,
                 batch, products.data());
    std::vector<float> best(tokens * (picks + 1));
    std::vector<int32_t> numbers(best.size());
    KeepBestIndexed({best.data(), numbers.data(), tokens, picks + 1}, {heads, queries.data(), logsums.data(), pool},
                    batch, 0);
  }

  void Samples() {
    const int rows = Between(1, 5), vocab = Between(1, 70), most = Between(1, 4);
    const int width = vocab + Between(0, 9), top = Between(1, 20);
    const auto values = Floats(rows * width);
    const Logits logits = {values.data(), rows, width, vocab, top};
    std::vector<Settings> settings(rows);
    for (Settings& row : settings) {
      row = {Between(0, 2) / 2.0f, Between(0, 4) / 4.0f, Between(0, 2) / 2.0f, 1.3f, 0.1f, 0.1f,
             Between(0, 80), Between(0, 1)};
    }
    std::vector<uint32_t> allowed(rows * ((vocab + 31) / 32));
    for (uint32_t& word : allowed) word = Between(0, 3) ? random() : 0;
    std::vector<uint16_t> counts(rows * vocab);
    for (uint16_t& count : counts) count = Between(0, 3);
    std::vector<int32_t> ids(rows * 2 * most), out(rows * (2 * most + 2 * top));
    for (int32_t& id : ids) id = Between(-1, width);
    Sample(logits, settings.data(), {allowed.data(), counts.data(), ids.data(), most}, out.data());
    Score(logits, ids.data(), 2 * most, true, out.data());
  }
};

int main(int, char** arguments) {
  SetThreads(3);
  for (int round = 0; round < std::atoi(arguments[1]); ++round) {
    // New threads have no scratch yet, so it too gets its exact size.
    const auto run = [round](unsigned caller) {
      Stress stress = {std::mt19937(2 * round + caller)};
      stress.Matrices();
      stress.Attentions();
      stress.Recurrences();
      stress.Blocks();
      stress.Norms();
      stress.Shortage();
      stress.Selections();
      stress.SparseReads();
      stress.Samples();
    };
    std::thread first(run, 0), second(run, 1);
    first.join();
    second.join();
  }
  std::puts("done");
}
