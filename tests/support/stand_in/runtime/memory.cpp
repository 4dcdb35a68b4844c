// Device memory under both of torch's allocators, and pinned host memory.
#include <sys/mman.h>

#include <algorithm>

#include "state.h"

namespace {
constexpr uintptr_t kPage = 4096;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

struct Range {
  size_t size;
  int device;
  bool is_pooled;
};
using Ranges = std::map<uintptr_t, Range>;
Ranges& allocations = *new Ranges;
Ranges& pins = *new Ranges;

// No memory lies this high. So a card of any size costs no RAM, and a host that reads device
// memory crashes, as it would with a real card.
uintptr_t next_address = 1UL << 48;

const Range* overlapping(const Ranges& ranges, const void* address, size_t size = 1) {
  auto start = (uintptr_t)address;
  auto after = ranges.lower_bound(start + size);
  if (after == ranges.begin()) return nullptr;
  auto& [first, range] = *std::prev(after);
  return start < first + range.size ? &range : nullptr;
}

cudaError_t allocate(void** address, size_t size, bool is_pooled) {
  Card& own = card();
  long needed = own.direct + own.pool_used + size;
  if (needed > state().capacity && !state().spill) return fail(cudaErrorMemoryAllocation);
  (is_pooled ? own.pool_used : own.direct) += size;
  // The pool keeps what was freed, as torch's release threshold asks, until the card is full.
  own.pool_reserved = std::min(own.pool_reserved, state().capacity - own.direct);
  own.pool_reserved = std::max(own.pool_reserved, own.pool_used);
  own.pool_used_high = std::max(own.pool_used_high, own.pool_used);
  own.pool_reserved_high = std::max(own.pool_reserved_high, own.pool_reserved);
  state().peak = std::max(state().peak, state().used());
  *address = (void*)next_address;
  allocations[next_address] = {size, current_device, is_pooled};
  next_address += (size / kPage + 1) * kPage;
  return cudaSuccess;
}

cudaError_t release(void* address) {
  if (!address) return cudaSuccess;
  auto found = allocations.extract((uintptr_t)address);
  if (!found) return fail(cudaErrorInvalidValue);
  Range& range = found.mapped();
  Card& own = state().cards[range.device];
  (range.is_pooled ? own.pool_used : own.direct) -= range.size;
  return cudaSuccess;
}

// A pool's handle is its card.
Card& card_of(cudaMemPool_t pool) { return *(Card*)pool; }

// The driver pins pages for writing: that fails if they are read-only, and copies a file's.
bool touch(void* address, size_t size) {
  uintptr_t first = (uintptr_t)address & ~(kPage - 1);
  return madvise((void*)first, (uintptr_t)address + size - first, kPopulateWrite) == 0;
}

bool has_room_to_pin(size_t size) { return state().pinned + (long)size <= state().pin_limit; }

cudaError_t refuse_pin(cudaError_t error) {
  state().totals["failed_pins"]++;
  return fail(error);
}

cudaError_t pin(void* address, size_t size) {
  pins[(uintptr_t)address] = {size, current_device, false};
  state().pinned += size;
  state().totals["pins"]++;
  state().totals["pin_bytes"] += size;
  return cudaSuccess;
}

cudaError_t unpin(void* address) {
  auto found = pins.extract((uintptr_t)address);
  if (!found) return fail(cudaErrorHostMemoryNotRegistered);
  state().pinned -= found.mapped().size;
  state().totals["unpins"]++;
  state().totals["unpin_bytes"] += found.mapped().size;
  return cudaSuccess;
}
}  // namespace

bool is_pinned(const void* address) { return overlapping(pins, address); }
bool is_on_device(const void* address) { return overlapping(allocations, address); }

EXPORT cudaError_t cudaMalloc(void** address, size_t size) {
  Call call(__func__);
  return allocate(address, size, false);
}

EXPORT cudaError_t cudaMallocAsync(void** address, size_t size, cudaStream_t) {
  Call call(__func__);
  return allocate(address, size, true);
}

EXPORT cudaError_t cudaFree(void* address) {
  Call call(__func__);
  return release(address);
}

EXPORT cudaError_t cudaFreeAsync(void* address, cudaStream_t) {
  Call call(__func__);
  return release(address);
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  Call call(__func__);
  *total = state().capacity;
  *free = std::max(state().capacity - card().used(), 0L);
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  *pool = (cudaMemPool_t)&state().cards[device];
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) {
  Call call(__func__);
  Card& own = card_of(pool);
  own.pool_reserved = std::max<size_t>(own.pool_used, std::min<size_t>(own.pool_reserved, keep));
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr name, void* value) {
  std::lock_guard lock(state().mutex);
  Card& own = card_of(pool);
  long& answer = *(long*)value;
  switch (name) {
    case cudaMemPoolAttrReservedMemCurrent: answer = own.pool_reserved; break;
    case cudaMemPoolAttrReservedMemHigh: answer = own.pool_reserved_high; break;
    case cudaMemPoolAttrUsedMemCurrent: answer = own.pool_used; break;
    case cudaMemPoolAttrUsedMemHigh: answer = own.pool_used_high; break;
    default: return fail(cudaErrorNotSupported);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr name, void*) {
  std::lock_guard lock(state().mutex);
  Card& own = card_of(pool);
  if (name == cudaMemPoolAttrReservedMemHigh) own.pool_reserved_high = own.pool_reserved;
  if (name == cudaMemPoolAttrUsedMemHigh) own.pool_used_high = own.pool_used;
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostRegister(void* address, size_t size, unsigned flags) {
  Call call(__func__);
  if (overlapping(pins, address, size)) return refuse_pin(cudaErrorHostMemoryAlreadyRegistered);
  if (!has_room_to_pin(size)) return refuse_pin(cudaErrorMemoryAllocation);
  bool must_write = state().pins_touch_pages && !(flags & cudaHostRegisterReadOnly);
  if (must_write && !touch(address, size)) return refuse_pin(cudaErrorInvalidValue);
  return pin(address, size);
}

EXPORT cudaError_t cudaHostUnregister(void* address) {
  Call call(__func__);
  return unpin(address);
}

EXPORT cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  Call call(__func__);
  if (!has_room_to_pin(size)) return refuse_pin(cudaErrorMemoryAllocation);
  *address = aligned_alloc(kPage, (size / kPage + 1) * kPage);
  return pin(*address, size);
}

EXPORT cudaError_t cudaFreeHost(void* address) {
  Call call(__func__);
  cudaError_t status = unpin(address);
  if (status == cudaSuccess) free(address);
  return status;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  Call call(__func__);
  *found = {};
  const Range* range = overlapping(allocations, address);
  if (range) found->type = cudaMemoryTypeDevice;
  else if ((range = overlapping(pins, address))) found->type = cudaMemoryTypeHost;
  found->device = range ? range->device : cudaInvalidDeviceId;
  return cudaSuccess;
}
