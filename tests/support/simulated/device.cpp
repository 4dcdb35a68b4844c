// A torch device, "sim", that computes with the CPU's kernels in host memory. It holds no policy:
// every allocation, operation, copy, stream and event is reported to machine.py.
#include <Python.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <torch/csrc/api/include/torch/version.h>

#include <cstring>
#include <ctime>

#define HAS_HOST_ALLOCATOR (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 8)

namespace {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Int = long long;
template <class T> using Optional = std::optional<T>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr DeviceIndex kMostCards = 2;

PyObject* machine = nullptr;
thread_local DeviceIndex current_card = 0;  // both per thread, as on CUDA
thread_local Int current_stream[kMostCards] = {};
thread_local int fallback_depth = 0;  // the fallback's own copies are not transfers

DeviceIndex card_of(Optional<Device> device) {
  return device && device->type() == kType && device->has_index() ? device->index() : current_card;
}

// To the machine, a card's default stream is the negative of its number.
Int key_of(DeviceIndex card, Int stream) { return stream ? stream : -card; }
Int key_of(const Stream& s) { return key_of(card_of(s.device()), s.id()); }
Int current_key(DeviceIndex card = current_card) { return key_of(card, current_stream[card]); }

struct OnCard {
  DeviceIndex before;
  OnCard(Optional<Device> device) : before(std::exchange(current_card, card_of(device))) {}
  ~OnCard() { current_card = before; }
};

struct InFallback {
  InFallback() { ++fallback_depth; }
  ~InFallback() { --fallback_depth; }
};

// The processor time that a thread spends outside the simulator and the CPU's kernels: what it
// would also spend with a real card.
struct HostTime {
  static inline bool is_counted = false;
  int depth = 0;
  Int left_at = 0, untaken = 0;

  static Int now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
  }
  void enter() {
    if (depth++ == 0 && left_at) untaken += now() - left_at;
  }
  void leave() {
    if (--depth == 0) left_at = is_counted ? now() : 0;
  }
};
thread_local HostTime host_time;

struct InSimulator {
  InSimulator() { host_time.enter(); }
  ~InSimulator() { host_time.leave(); }
};

Int report(const char* what, Int a = 0, Int b = 0, const char* text = "") {
  if (!machine) return 0;
  InSimulator untimed;
  auto gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);  // tensors are freed while exceptions unwind
  PyObject* result = PyObject_CallFunction(machine, "sLLLs", what, current_key(), a, b, text);
  Int answer = result && result != Py_None ? PyLong_AsLongLong(result) : 0;
  if (!result) PyErr_WriteUnraisable(machine);
  Py_XDECREF(result);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return answer;
}

bool on_device(const Tensor& t) { return t.defined() && t.device().type() == kType; }

// ";<r or w> <first byte> <end byte> <sizes...>"
std::string describe(const Tensor& t, char access) {
  if (!t.defined() || t.numel() == 0) return "";
  Int span = 1, start = (Int)t.const_data_ptr();
  for (int i = 0; i < t.dim(); i++) span += (t.size(i) - 1) * t.stride(i);
  std::string text = std::string(";") + access + " " + std::to_string(start) + " " +
                     std::to_string(start + span * t.itemsize());
  for (auto size : t.sizes()) text += " " + std::to_string(size);
  return text;
}

void release(void* pointer) {
  if (!pointer) return;
  InSimulator untimed;
  report("free", (Int)pointer);
  c10::free_cpu(pointer);
}

void* obtain(const char* kind, size_t nbytes) {
  if (!nbytes) return nullptr;
  InSimulator untimed;
  TORCH_CHECK_WITH(OutOfMemoryError, report("fits", nbytes, 0, kind),
                   "sim out of memory. Tried to allocate ", nbytes, " bytes (", kind, ")");
  void* pointer = c10::alloc_cpu(nbytes);
  std::memset(pointer, 0xFF, nbytes);  // unwritten memory reads as NaN
  report("alloc", (Int)pointer, nbytes, kind);
  return pointer;
}

struct DeviceMemory : c10::Allocator {
  c10::DataPtr allocate(size_t n) override {
    void* pointer = obtain("device", n);
    return {pointer, pointer, release, Device(kType, current_card)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} device_memory;

#if HAS_HOST_ALLOCATOR
struct HostAllocator : at::HostAllocator {
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
#else
using HostAllocator = c10::Allocator;
#endif

struct PinnedMemory : HostAllocator {
  c10::DataPtr allocate(size_t n) override {
    void* pointer = obtain("pinned", n);
    return {pointer, pointer, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
} pinned_memory;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return report("is_pinned", (Int)pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    OnCard card(storage.device());
    c10::DataPtr fresh = device_memory.allocate(nbytes);
    if (size_t kept = std::min(nbytes, storage.nbytes())) std::memcpy(fresh.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(nbytes);
  }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

Stream stream_with(Device d, Int id) { return Stream(Stream::UNSAFE, Device(kType, card_of(d)), id); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  Device exchangeDevice(Device d) const override {
    return Device(kType, std::exchange(current_card, card_of(d)));
  }
  Device getDevice() const override { return Device(kType, current_card); }
  void setDevice(Device d) const override { current_card = card_of(d); }
  void uncheckedSetDevice(Device d) const noexcept override { current_card = card_of(d); }
  DeviceIndex deviceCount() const noexcept override { return kMostCards; }
  Stream getStream(Device d) const noexcept override {
    return stream_with(d, current_stream[card_of(d)]);
  }
  Stream getDefaultStream(Device d) const override { return stream_with(d, 0); }
  Stream getNewStream(Device d, int) const override {
    return stream_with(d, report("new_stream", card_of(d)));
  }
  Stream exchangeStream(Stream s) const noexcept override {
    return stream_with(s.device(), std::exchange(current_stream[card_of(s.device())], s.id()));
  }
  bool queryStream(const Stream& s) const override { return report("stream_query", key_of(s)); }
  void synchronizeStream(const Stream& s) const override { report("stream_sync", key_of(s)); }
  void synchronizeDevice(const DeviceIndex) const override { report("device_sync"); }
  void record(void** event, const Stream& s, const DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = (void*)report("new_id");
    report("event_record", (Int)*event, key_of(s));
  }
  void block(void* event, const Stream& s) const override {
    if (event) report("event_wait", (Int)event, key_of(s));
  }
  bool queryEvent(void* event) const override { return !event || report("event_query", (Int)event); }
  void synchronizeEvent(void* event) const override {
    if (event) report("event_sync", (Int)event);
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    if (event) report("event_drop", (Int)event);
  }
  double elapsedTime(void* from, void* to, const DeviceIndex) const override {
    return report("elapsed_ns", (Int)from, (Int)to) / 1e6;
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

Tensor empty(c10::IntArrayRef size, Optional<c10::ScalarType> dtype, Optional<c10::Layout>,
             Optional<Device> device, Optional<bool>, Optional<c10::MemoryFormat> format) {
  OnCard card(device);
  return at::detail::empty_generic(size, &device_memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Optional<c10::ScalarType> dtype,
                     Optional<c10::Layout>, Optional<Device> device, Optional<bool>) {
  OnCard card(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor seen_from_host(const Tensor& t) {
  if (!on_device(t)) return t;
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(c10::kCPU));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (!target.numel()) return target;
  InSimulator untimed;
  OnCard card(on_device(source) ? source.device() : target.device());
  // CUDA copies between cards on the source's stream, with a barrier each way.
  Int here = current_key(), there = current_key(card_of(target.device()));
  if (here != there) report("stream_wait", here, there);
  std::string text = fallback_depth ? "" : "copy" + describe(source, 'r') + describe(target, 'w');
  if (!fallback_depth) report("before_copy", 0, 0, text.c_str());
  seen_from_host(target).copy_(seen_from_host(source));
  bool converts = source.dtype() != target.dtype() || source.strides() != target.strides();
  if (!fallback_depth)
    report("copy", on_device(source) + 2 * on_device(target), non_blocking + 2 * converts, text.c_str());
  if (here != there) report("stream_wait", there, here);
  return target;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  target.resize_(source.sizes());
  return copy_from(source, target, false);
}

template <class Visit> void each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (auto& item : value.toListRef()) each_tensor(item, visit);
}

Optional<Device> card_among(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Optional<Device> found;
  for (auto& value : torch::jit::last(stack, op.schema().arguments().size()))
    each_tensor(value, [&](const Tensor& t) {
      if (!found && on_device(t)) found = t.device();
    });
  return found;
}

void metadata_only(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  OnCard card(card_among(op, stack));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  for (auto& result : schema.returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return metadata_only(op, stack);
  InSimulator untimed;
  OnCard card(card_among(op, stack));
  const Device device(kType, current_card);
  std::string text = schema.name();
  std::vector<Tensor> written;
  size_t count = schema.arguments().size();
  for (size_t i = 0; i < count; i++) {
    auto& argument = schema.arguments()[i];
    each_tensor((*stack)[stack->size() - count + i], [&](const Tensor& t) {
      bool may_be_in_ram = t.dim() == 0 || argument.name() == "indices";
      TORCH_CHECK(on_device(t) ? t.device() == device : may_be_in_ram,
                  "Expected all tensors to be on the same device, but found ", device, " and ",
                  t.device(), " in ", schema.name());
      if (!on_device(t)) return;
      if (argument.alias_info() && argument.alias_info()->isWrite()) written.push_back(t);
      else text += describe(t, 'r');
    });
  }
  {
    InFallback guard;
    at::native::cpu_fallback(op, stack);
  }
  count = schema.returns().size();
  for (size_t i = 0; i < count; i++)
    if (!schema.returns()[i].alias_info())
      each_tensor((*stack)[stack->size() - count + i], [&](const Tensor& t) {
        if (on_device(t)) written.push_back(t);
      });
  for (auto& t : written) text += describe(t, 'w');
  report("op", 0, 0, text.c_str());
}

void record_stream(Tensor& t, Stream s) {
  report("record_stream", (Int)t.storage().data(), key_of(s));
}

// As between CPU and CUDA tensors: `param.data = ...` may cross devices, but not classes.
bool shallow_copy_works(const Tensor& a, const Tensor& b) {
  return a.key_set().has(c10::DispatchKey::Python) == b.key_set().has(c10::DispatchKey::Python) &&
         !a.is_meta() && !b.is_meta();
}

template <auto Function> auto boxed() { return torch::CppFunction::makeFromBoxedFunction<Function>(); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<&fallback>()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("record_stream", record_stream);
  m.impl("_has_compatible_shallow_copy_type", shallow_copy_works);
  for (auto* name : {"resize_", "set_.source_Tensor", "set_.source_Storage",
                     "set_.source_Storage_storage_offset", "is_set_to"})
    m.impl(name, boxed<&metadata_only>());
  // Left alone these decompose, which rounds differently and gives attention an N x N matrix.
  for (auto* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm",
                     "scaled_dot_product_attention"})
    m.impl(name, boxed<&fallback>());
}
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {  // torch 2.7 has no fallback for this key
  m.impl("_has_compatible_shallow_copy_type", torch::CppFunction::makeFallthrough());
}
}  // namespace

extern "C" int get_card() { return current_card; }
extern "C" void set_card(int card) { current_card = card; }

extern "C" void count_host_time(bool is_counted) { HostTime::is_counted = is_counted; }

// Python brackets its own work with these. The first gives the host time since it was last called.
extern "C" Int enter_simulator() {
  host_time.enter();
  return std::exchange(host_time.untaken, 0);
}
extern "C" void leave_simulator() { host_time.leave(); }

extern "C" void set_machine(PyObject* object) {
  static const bool registered = [] {
    c10::SetAllocator(kType, &device_memory);
#if HAS_HOST_ALLOCATOR
    at::setHostAllocator(kType, &pinned_memory);
#endif
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    at::globalContext().lazyInitDevice(kType);  // or `is_pinned` is false without asking us
    return true;
  }();
  (void)registered;
  Py_INCREF(object);
  machine = object == Py_None ? nullptr : object;
}
