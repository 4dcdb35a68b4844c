// Real time, in which threads do wait for the device. The clock leaps over the moments when all
// of them are waiting, so that an hour of a card's work takes only as long as the host's part.
#include <dirent.h>
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <set>

#include "state.h"

namespace {
// A thread that sleeps for a millisecond looks idle, so a long leap waits until it would be back.
constexpr double kShortLeap = 0.02, kLongestNap = 0.002;

std::atomic<double> leapt = 0;
std::mutex& sleepers_lock = *new std::mutex;
std::condition_variable& sleepers_changed = *new std::condition_variable;
auto& sleepers = *new std::set<std::pair<double, int>>;  // when each wakes, and its thread

bool is_runnable(const char* thread) {
  char text[128] = {};
  int file = open((std::string("/proc/self/task/") + thread + "/stat").c_str(), O_RDONLY);
  bool was_read = read(file, text, sizeof text - 1) > 0;
  close(file);
  const char* name_end = was_read ? strrchr(text, ')') : nullptr;
  return name_end && name_end[2] != 'S';
}

bool others_are_idle() {
  DIR* threads = opendir("/proc/self/task");
  bool is_idle = true;
  for (dirent* thread; is_idle && (thread = readdir(threads));) {
    int id = atoi(thread->d_name);
    is_idle = !id || id == gettid() || !is_runnable(thread->d_name);
  }
  closedir(threads);
  return is_idle;
}
}  // namespace

EXPORT double stand_in_now() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec / 1e9 + leapt;
}

// The thread that is to wake first watches the others, and leaps for them all.
EXPORT void stand_in_sleep_until(double time) {
  if (time <= stand_in_now()) return;
  std::unique_lock lock(sleepers_lock);
  auto own = sleepers.emplace(time, gettid()).first;
  double busy_at = stand_in_now();
  for (int idle_looks = 0; time > stand_in_now();) {
    if (own != sleepers.begin()) {
      sleepers_changed.wait(lock);
      busy_at = stand_in_now();
      continue;
    }
    lock.unlock();
    if (others_are_idle()) {
      idle_looks++;
    } else {
      idle_looks = 0;
      usleep(20);
      busy_at = stand_in_now();
    }
    lock.lock();
    double left = time - stand_in_now();
    bool is_safe = left < kShortLeap || stand_in_now() - busy_at > kLongestNap;
    // One look can miss work that passes from one thread to another.
    if (idle_looks >= 2 && is_safe && own == sleepers.begin()) leapt = leapt + std::max(left, 0.0);
  }
  sleepers.erase(own);
  sleepers_changed.notify_all();
}
