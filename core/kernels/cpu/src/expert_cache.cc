#include "expert_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace tomlm {
namespace {

// Memory is counted in aligned blocks as large as a huge page, since one fault may map that much.
constexpr uintptr_t kBlockBytes = 2 << 20;
// A wave takes at most this share of the budget, so that it does not push out what was just used.
constexpr int64_t kWavesInBudget = 4;

class ExpertCache {
 public:
  ExpertCache(const uint8_t* mapping, int64_t bytes, int64_t budget)
      : begin_(uintptr_t(mapping)), end_(begin_ + bytes), budget_(budget) {}

  bool Holds(const uint8_t* address) const { return begin_ <= uintptr_t(address) && uintptr_t(address) < end_; }
  int64_t budget() const { return budget_; }

  // Marks these bytes as in use, and has the system start to read any that are on disk.
  void Use(const uint8_t* first, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const uintptr_t last = (uintptr_t(first) + bytes - 1) / kBlockBytes;
    for (uintptr_t block = uintptr_t(first) / kBlockBytes; block <= last; ++block, ++just_used_) {
      if (const auto place = places_.find(block); place != places_.end()) {
        by_age_.splice(by_age_.end(), by_age_, place->second);
      } else {
        places_[block] = by_age_.insert(by_age_.end(), block);
        Advise(block, MADV_WILLNEED);
      }
    }
  }

  // Drops the oldest blocks, down to the budget. Those used since the last call stay, however small the budget is.
  void Trim() {
    const std::lock_guard lock(mutex_);
    const size_t most = std::max<size_t>(budget_ / kBlockBytes, std::exchange(just_used_, 0));
    while (by_age_.size() > most) {
      Advise(by_age_.front(), MADV_DONTNEED);
      places_.erase(by_age_.front());
      by_age_.pop_front();
    }
  }

 private:
  void Advise(uintptr_t block, int advice) const {
    const uintptr_t from = std::max(block * kBlockBytes, begin_), to = std::min((block + 1) * kBlockBytes, end_);
    madvise(reinterpret_cast<void*>(from), to - from, advice);
  }

  const uintptr_t begin_, end_;
  const int64_t budget_;
  std::mutex mutex_;
  size_t just_used_ = 0;
  std::list<uintptr_t> by_age_;
  std::unordered_map<uintptr_t, std::list<uintptr_t>::iterator> places_;
};

std::mutex caches_mutex;
std::map<const uint8_t*, std::shared_ptr<ExpertCache>> caches;

std::shared_ptr<ExpertCache> CacheOf(const uint8_t* address) {
  const std::lock_guard lock(caches_mutex);
  for (const auto& [mapping, cache] : caches) {
    if (cache->Holds(address)) return cache;
  }
  return nullptr;
}

}  // namespace

void WatchExperts(const uint8_t* mapping, int64_t bytes, int64_t budget) {
  const std::lock_guard lock(caches_mutex);
  caches[mapping] = std::make_shared<ExpertCache>(mapping, bytes, budget);
}

void ForgetExperts(const uint8_t* mapping) {
  const std::lock_guard lock(caches_mutex);
  caches.erase(mapping);
}

void InWaves(const uint8_t* stack, int64_t expert_bytes, int64_t experts, const int32_t* sizes, int64_t rows,
             const std::function<void(const Wave&)>& multiply) {
  const auto cache = CacheOf(stack);
  if (!cache) return multiply({0, experts, 0, rows});

  const int64_t most_chosen = std::max<int64_t>(cache->budget() / kWavesInBudget / expert_bytes, 1);
  for (int64_t expert = 0, row = 0; expert < experts;) {
    Wave wave = {expert, 0, row, 0};
    for (int64_t chosen = 0; expert < experts && (chosen < most_chosen || sizes[expert] <= 0); ++expert) {
      if (sizes[expert] <= 0) continue;
      cache->Use(stack + expert * expert_bytes, expert_bytes);
      row += std::min<int64_t>(sizes[expert], rows - row);
      ++chosen;
    }
    cache->Trim();
    wave.experts = expert - wave.first_expert;
    wave.rows = (expert == experts ? rows : row) - wave.first_row;
    multiply(wave);
  }
}

}  // namespace tomlm
