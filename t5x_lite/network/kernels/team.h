// Threads that share a kernel's tasks. A kernel takes tens of microseconds, which is also what
// waking a thread takes, so XLA's own pool is too slow here: ours stay awake between kernels.
#pragma once

#include <immintrin.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>

class Team {
 public:
  using Task = std::function<void(int64_t)>;

  // Calls task(0) to task(count - 1), and returns once all are done.
  static void Run(int64_t count, const Task& task) {
    static Team& team = *new Team;  // Never destroyed: its threads live as long as the process.
    std::unique_lock<std::mutex> owner(team.owner_, std::try_to_lock);
    if (count > 1 && owner) return team.Share(count, task);
    for (int64_t index = 0; index < count; ++index) task(index);
  }

 private:
  static constexpr int kMaxThreads = 16;
  static constexpr std::chrono::microseconds kAwake{300};

  Team() {
    cpu_set_t cores;
    int threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    for (int index = 1; index < std::min(threads, kMaxThreads); ++index) {
      std::thread([this] { Serve(); }).detach();
    }
  }

  void Share(int64_t count, const Task& task) {
    task_ = &task;
    count_ = count;
    unfinished_ = count;
    unclaimed_ = count;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Work();
    for (int spins = 0; unfinished_ > 0; ++spins) {
      spins < 1000 ? _mm_pause() : std::this_thread::yield();
    }
  }

  // A thread reads task_ only after a claim, and Share outlasts every claimed task.
  void Work() {
    for (int64_t left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*task_)(count_ - left);
      --unfinished_;
    }
  }

  [[noreturn]] void Serve() {
    // As in XLA's threads: denormal numbers, which the softmax makes, would be very slow.
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
    while (true) {
      Work();
      auto bedtime = std::chrono::steady_clock::now() + kAwake;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < bedtime) {
        std::this_thread::yield();
      }
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  std::mutex owner_, sleep_;
  std::condition_variable wake_;
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<int> sleepers_{0};
};
