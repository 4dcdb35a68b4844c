// What torch asks about devices, contexts, kernels and errors. The cards look like an H100.
#include <cstring>

#include "state.h"

namespace {
constexpr int kMaxThreads = 1024;
void* const kSomeHandle = (void*)8;  // anything but null; nobody looks behind it

cudaError_t answer(int* where, int value) {
  *where = value;
  return cudaSuccess;
}
}  // namespace

EXPORT cudaError_t cudaGetDeviceCount(int* count) { return answer(count, state().card_count); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 13000); }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, ...) { return answer(value, 1); }

EXPORT cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= state().card_count) return fail(cudaErrorInvalidDevice);
  current_device = device;
  Call call(__func__);  // since CUDA 12 this makes a context, too
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "CUDA stand-in");
  properties->totalGlobalMem = state().capacity;
  properties->major = 9;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = kMaxThreads;
  properties->maxThreadsPerMultiProcessor = 2 * kMaxThreads;
  properties->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxGridSize[axis] = axis ? UINT16_MAX : INT32_MAX;
    properties->maxThreadsDim[axis] = kMaxThreads;
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// Kernels

EXPORT cudaError_t __cudaGetKernel(void** kernel, const void*) {
  *kernel = kSomeHandle;
  return cudaSuccess;
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = kMaxThreads;
  return cudaSuccess;
}

EXPORT cudaError_t cudaFuncSetAttribute(...) { return cudaSuccess; }

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, ...) {
  return answer(blocks, 1);
}

// No graph is ever captured, but the allocators ask.

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, int* status) { return answer(status, 0); }
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, int* status, ...) { return answer(status, 0); }
EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(...) { return cudaSuccess; }
EXPORT cudaError_t cudaDeviceSetGraphMemAttribute(...) { return cudaSuccess; }

EXPORT cudaError_t cudaDeviceGetGraphMemAttribute(int, int, size_t* bytes) {
  *bytes = 0;
  return cudaSuccess;
}

// The two calls that torch makes to the driver itself. For them this library is named libcuda.

EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, state().cards[device].has_context);
}

EXPORT int cuCtxGetCurrent(void** context) {
  *context = kSomeHandle;
  return 0;
}
