// Threads that share a kernel's tasks. A kernel takes tens of microseconds, which is also what
// waking a thread takes, so XLA's own pool is too slow here: ours stay awake between kernels.
//
// It uses POSIX threads, since the C++ library that the process has loaded may be an old one.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>

#include "simd.h"

class ThreadPool {
 public:
  int size() const { return size_; }

  // The count includes the caller's thread.
  void Resize(int count) {
    pthread_mutex_lock(&owner_);
    size_ = std::clamp(count, 1, kMaxThreads);
    pthread_mutex_unlock(&owner_);
  }

  // Calls task(0) to task(count - 1), each of which takes roughly `cycles`, and waits for them.
  template <typename Task>
  void Run(int64_t count, int64_t cycles, const Task& task) {
    Call call = [](const void* task, int64_t index) { (*static_cast<const Task*>(task))(index); };
    Divide(count, cycles, call, &task);
  }

 private:
  using Call = void (*)(const void* task, int64_t index);
  static constexpr int kMaxThreads = 16;
  static constexpr int64_t kWorthSharingCycles = 8000, kClaimCycles = 100'000;
  static constexpr int64_t kAwakeNanoseconds = 300'000;

  // Each thread starts on its own run of tasks, so that it reads memory in order.
  struct alignas(64) Share {
    std::atomic<uint64_t> tasks{0};  // The next one in the low half, and the end in the high.
  };

  // A condition that one thread waits for and another brings about.
  struct Signal {
    // While awake it yields, so that it takes no time from a thread that has work for this core.
    template <typename Ready>
    void Wait(Ready ready) {
      if (ready()) return;
      for (int64_t bedtime = Now() + kAwakeNanoseconds; Now() < bedtime; sched_yield()) {
        for (int spins = 0; spins < 256; ++spins) {
          if (ready()) return;
        }
      }
      pthread_mutex_lock(&mutex);
      for (++sleepers; !ready();) pthread_cond_wait(&changed, &mutex);
      --sleepers;
      pthread_mutex_unlock(&mutex);
    }

    void Notify() {
      if (sleepers == 0) return;
      pthread_mutex_lock(&mutex);
      pthread_mutex_unlock(&mutex);
      pthread_cond_broadcast(&changed);
    }

    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
    std::atomic<int> sleepers{0};
  };

  static int64_t Now() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
  }

  NOINLINE void Divide(int64_t count, int64_t cycles, Call call, const void* task) {
    bool wanted = size_ > 1 && count > 1 && count * cycles >= kWorthSharingCycles;
    if (!wanted || pthread_mutex_trylock(&owner_) != 0) {
      for (int64_t index = 0; index < count; ++index) call(task, index);
      return;
    }
    int size = size_;
    for (pthread_t thread; started_ < size; ++started_) {  // Others do a missing thread's share.
      if (pthread_create(&thread, nullptr, Serve, this) == 0) pthread_detach(thread);
    }
    call_ = call, task_ = task, unfinished_ = count;
    most_claimed_ = 1 + kClaimCycles / cycles;
    for (int index = 0; index < size; ++index) {
      shares_[index].tasks = count * index / size | count * (index + 1) / size << 32;
    }
    ++round_;
    begun_.Notify();
    Work(0);
    finished_.Wait([&] { return unfinished_ == 0; });
    pthread_mutex_unlock(&owner_);
  }

  // Runs this thread's share of the tasks, then steals from the others, so that a descheduled thread
  // delays nobody. task_ is read only after a claim, and Divide waits for every claimed task.
  void Work(int me) {
    int64_t done = 0;
    for (int turn = 0, size = size_; turn < size && me < size; ++turn) {
      auto& tasks = shares_[(me + turn) % size].tasks;
      for (uint64_t left = tasks; static_cast<uint32_t>(left) < left >> 32; left = tasks) {
        // A claim stalls the reading of memory, so small tasks are claimed several at a time.
        int64_t first = static_cast<uint32_t>(left), end = left >> 32;
        int64_t count = std::clamp<int64_t>((end - first) / 2, 1, most_claimed_);
        if (!tasks.compare_exchange_weak(left, left + count)) continue;
        for (int64_t index = first; index < first + count; ++index) call_(task_, index);
        done += count;
      }
    }
    if (done && (unfinished_ -= done) == 0) finished_.Notify();
  }

  static void* Serve(void* self) {
    ThreadPool& pool = *static_cast<ThreadPool*>(self);
    FlushDenormals flush;
    for (int me = ++pool.serving_;;) {
      uint64_t served = pool.round_;
      pool.Work(me);
      pool.begun_.Wait([&] { return pool.round_ != served; });
    }
  }

  std::atomic<int> size_{1}, serving_{0};
  int started_ = 1;
  Share shares_[kMaxThreads];
  alignas(64) pthread_mutex_t owner_ = PTHREAD_MUTEX_INITIALIZER;
  alignas(64) std::atomic<uint64_t> round_{0};
  Call call_ = nullptr;
  const void* task_ = nullptr;
  std::atomic<int64_t> most_claimed_{1};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) Signal begun_, finished_;
};

inline ThreadPool pool;
