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
    if (count > 1 && owner) return team.Divide(count, task);
    for (int64_t index = 0; index < count; ++index) task(index);
  }

 private:
  static constexpr int kMaxThreads = 16;
  static constexpr std::chrono::microseconds kAwake{300};

  // Each thread starts on its own run of tasks, so that it reads memory in order.
  struct alignas(64) Share {
    std::atomic<uint64_t> tasks{0};  // The next one in the low half, and the end in the high.
  };

  Team() {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    threads_ = std::min(count, kMaxThreads);
    for (int me = 1; me < threads_; ++me) std::thread([this, me] { Serve(me); }).detach();
  }

  void Divide(int64_t count, const Task& task) {
    task_ = &task;
    unfinished_ = count;
    for (int index = 0; index < threads_; ++index) {
      shares_[index].tasks = count * index / threads_ | count * (index + 1) / threads_ << 32;
    }
    ++round_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Work(0);
    for (int spins = 0; unfinished_ > 0; ++spins) {
      spins < 1000 ? _mm_pause() : std::this_thread::yield();
    }
  }

  // A thread reads task_ only after a claim, and Divide outlasts every claimed task.
  void Work(int me) {
    int64_t done = 0;
    for (int turn = 0; turn < threads_; ++turn) {
      auto& tasks = shares_[(me + turn) % threads_].tasks;
      for (uint64_t left = tasks; static_cast<uint32_t>(left) < left >> 32; left = tasks) {
        if (!tasks.compare_exchange_weak(left, left + 1)) continue;
        (*task_)(static_cast<uint32_t>(left));
        ++done;
      }
    }
    unfinished_ -= done;
  }

  [[noreturn]] void Serve(int me) {
    // As in XLA's threads: denormal numbers, which the softmax makes, would be very slow.
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
    while (true) {
      uint64_t served = round_;
      Work(me);
      auto bedtime = std::chrono::steady_clock::now() + kAwake;
      while (round_ == served && std::chrono::steady_clock::now() < bedtime) {
        std::this_thread::yield();
      }
      if (round_ != served) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [&] { return round_ != served; });
      --sleepers_;
    }
  }

  int threads_;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
  const Task* task_ = nullptr;
  Share shares_[kMaxThreads];
  alignas(64) std::atomic<uint64_t> round_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<int> sleepers_{0};
};
