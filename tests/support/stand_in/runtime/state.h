// A CUDA runtime that does no work, preloaded in place of NVIDIA's. What its parts share.
#pragma once

#include <driver_types.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kMaxCards = 8;

inline long from_environment(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

// One GPU's memory, as its driver sees it.
struct Card {
  bool has_context = false;
  long direct = 0;                            // from cudaMalloc
  long pool_used = 0, pool_reserved = 0;      // from cudaMallocAsync
  long pool_used_high = 0, pool_reserved_high = 0;
  double link_free_at[2] = {0, 0};            // for downloads and for uploads

  long used() const { return direct + pool_reserved; }
};

// The whole machine: its settings, its cards and its counters. machine.py describes the names.
struct State {
  std::mutex mutex;
  int card_count = from_environment("STAND_IN_CARDS", 1);
  long capacity = from_environment("STAND_IN_CAPACITY", 8L << 30);
  long pin_limit = 1L << 50, spill = 0, pins_touch_pages = 0, skips_downloads = 0;
  long link_rate = 12e9, flop_rate = 50e12, real_time = 0;
  Card cards[kMaxCards];
  long peak = 0, pinned = 0;
  std::map<std::string, long> totals, calls;  // since the last reset

  long used() const {
    long sum = 0;
    for (auto& card : cards) sum += card.used();
    return sum;
  }
};

// Never destroyed, since torch still calls the runtime while the process exits.
inline State& state() {
  static auto* one = new State;
  return *one;
}

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

inline Card& card() { return state().cards[current_device]; }

// As in CUDA, the failure is also reported by the thread's next cudaGetLastError.
inline cudaError_t fail(cudaError_t error) { return last_error = error; }

EXPORT double stand_in_now();
EXPORT void stand_in_sleep_until(double time);

// A thread's clock moves only when it waits.
inline thread_local double host_time = 0;

// Holds the lock for one call and counts it. Such a call makes a context on the current device.
struct Call {
  std::unique_lock<std::mutex> lock{state().mutex};
  explicit Call(const char* name) {
    state().calls[name]++;
    card().has_context = true;
  }
  ~Call() {
    lock.unlock();
    if (state().real_time) stand_in_sleep_until(host_time);
  }
};

// These need the lock.
bool is_pinned(const void* address);
bool is_on_device(const void* address);
void occupy(cudaStream_t stream, double seconds);
