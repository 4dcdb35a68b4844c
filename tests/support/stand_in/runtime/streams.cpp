// Streams, events, copies and launches. Nothing runs and nobody really waits: each stream has a
// virtual clock, which is what events measure. Python's time is not on it, except in real time.
#include <algorithm>
#include <cstring>
#include <utility>

#include "state.h"

struct CUstream_st {
  double time = 0;  // when its last work ends
};

struct CUevent_st {
  bool has_timing, is_recorded = false;
  double time = 0;
};

namespace {
constexpr double kKernelSeconds = 2e-6;
constexpr size_t kLargeDownload = 1 << 20, kQueueLength = 1024;

CUstream_st default_streams[kMaxCards];
double latest_time = 0;  // of any stream

// Every thread follows the one that computes, but a wait in another does not hold that one up.
double computing_threads_time = 0;

thread_local cudaStream_t launch_stream = nullptr;

// The handles up to cudaStreamPerThread are CUDA's names for the default stream.
bool is_default(cudaStream_t stream) { return stream <= cudaStreamPerThread; }

double& clock_of(cudaStream_t stream) {
  return (is_default(stream) ? &default_streams[current_device] : stream)->time;
}

double next_start(cudaStream_t stream) {
  double now = state().real_time ? stand_in_now() : 0;
  return std::max({clock_of(stream), host_time, computing_threads_time, now});
}

// Off real time all work counts as done. Otherwise polling would never end, with no time passing.
cudaError_t query(double time) {
  return state().real_time && time > stand_in_now() ? cudaErrorNotReady : cudaSuccess;
}

void run_until(cudaStream_t stream, double time) {
  clock_of(stream) = time;
  latest_time = std::max(latest_time, time);
}

cudaError_t host_waits_until(double time) {
  host_time = std::max(host_time, time);
  return cudaSuccess;
}

cudaError_t launch(cudaStream_t stream) {
  Call call("cudaLaunchKernel");
  occupy(stream, kKernelSeconds);
  return cudaSuccess;
}

void transfer(cudaStream_t stream, const void* host_side, size_t size, bool is_upload) {
  bool is_direct = is_pinned(host_side);
  double& link_free_at = card().link_free_at[is_upload];
  double seconds = size * (is_direct ? 1.0 : 2.0) / state().link_rate;
  link_free_at = std::max(next_start(stream), link_free_at) + seconds;
  run_until(stream, link_free_at);
  if (!is_direct) host_waits_until(link_free_at);
  auto total = !is_upload ? "downloaded" : is_direct ? "uploaded_pinned" : "uploaded_pageable";
  state().totals[total] += size;
}

cudaError_t create(cudaStream_t* stream) {
  Call call("cudaStreamCreate");
  *stream = new CUstream_st;
  return cudaSuccess;
}
}  // namespace

void occupy(cudaStream_t stream, double seconds) {
  if (is_default(stream)) computing_threads_time = std::max(computing_threads_time, host_time);
  run_until(stream, next_start(stream) + seconds);
  // The driver queues about a thousand launches, and then holds up the thread that makes more.
  static thread_local long launches = 0;
  static thread_local double earlier_half_ends = 0;
  if (state().real_time && ++launches % (kQueueLength / 2) == 0)
    host_waits_until(std::exchange(earlier_half_ends, clock_of(stream)));
}

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, ...) { return create(stream); }
EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, ...) { return create(stream); }

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  Call call(__func__);
  run_until(stream, std::max(next_start(stream), event->time));
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Call call(__func__);
  state().totals["stream_syncs"]++;
  return host_waits_until(clock_of(stream));
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  Call call(__func__);
  return host_waits_until(latest_time);
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Call call(__func__);
  return query(clock_of(stream));
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  Call call(__func__);
  return query(event->time);
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  Call call("cudaEventCreate");
  *event = new CUevent_st{!(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Call call(__func__);
  delete event;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Call call(__func__);
  event->time = next_start(stream);
  event->is_recorded = true;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Call call(__func__);
  return host_waits_until(event->time);
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Call call(__func__);
  for (auto* event : {start, end})
    if (!event->has_timing || !event->is_recorded) return fail(cudaErrorInvalidResourceHandle);
  *milliseconds = (end->time - start->time) * 1e3;
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                                   cudaStream_t stream) {
  bool is_read = false;
  {
    Call call(__func__);
    bool to_device = is_on_device(to), from_device = is_on_device(from);
    if (to_device && from_device) occupy(stream, kKernelSeconds);
    else if (to_device) transfer(stream, from, size, true);
    else if (!from_device) return fail(cudaErrorInvalidValue);
    else {
      bool is_bulk = !is_default(stream) || (state().real_time && size >= kLargeDownload);
      is_read = !(state().skips_downloads && is_bulk);
      transfer(stream, to, size, false);
    }
  }
  // Everything on the device reads as zero. This is outside the lock, since a thread that reads a
  // counter would wait for it with Python's own lock held, and so stop every other thread.
  if (is_read) memset(to, 0, size);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return launch(stream); }

// nvcc turns `kernel<<<grid, block, shared, stream>>>` into a push, a pop and a launch.
EXPORT unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  launch_stream = stream;
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = launch_stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

EXPORT cudaError_t cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, ...) {
  return launch(config->stream);
}
