// One set of worker threads for all kernels.
#pragma once

#include <cstdint>

namespace tomlm {

// Sets how many threads share a loop, the caller included. It has no effect after the first loop.
void SetThreads(int threads);

void RunTasks(int64_t count, void (*run)(const void* context, int64_t task), const void* context);

// Calls `body(task)` for each task below `count`. A thread mostly gets neighbouring tasks, in rising order. If any
// task throws `std::bad_alloc`, so does this, in the caller and when no task is running.
template <class Body>
void ParallelFor(int64_t count, const Body& body) {
  RunTasks(count, [](const void* context, int64_t task) { (*static_cast<const Body*>(context))(task); }, &body);
}

}  // namespace tomlm
