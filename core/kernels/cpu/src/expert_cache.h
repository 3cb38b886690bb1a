// Bounds how much of a mapped file of experts is in the process's memory. The file stays mapped whole, so this only
// ever advises the system: whatever it drops is read again, and no result depends on it.
#pragma once

#include <cstdint>
#include <functional>

namespace tomlm {

// From now on, keeps at most `budget` of these bytes in memory, dropping those used longest ago.
void WatchExperts(const uint8_t* mapping, int64_t bytes, int64_t budget);
void ForgetExperts(const uint8_t* mapping);

// Neighbouring experts, and the rows that go to them.
struct Wave {
  int64_t first_expert, experts, first_row, rows;
};

// Calls `multiply` on waves that cover all the experts and all the rows, each once its experts are in memory. A stack
// that is in no watched mapping is one wave.
void InWaves(const uint8_t* stack, int64_t expert_bytes, int64_t experts, const int32_t* sizes, int64_t rows,
             const std::function<void(const Wave&)>& multiply);

}  // namespace tomlm
