// Two accelerators made of host memory and the CPU's kernels. They count what a GPU would make costly, and fail on order.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>
#include <map>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDevices = 2;

// Python reads and sets these by name.
std::atomic<int64_t> bytes_in_use, capacity{INT64_MAX}, waits, is_busy, has_failed, events_destroyed;
const std::map<std::string, std::atomic<int64_t>*> gauges{
    {"bytes_in_use", &bytes_in_use}, {"capacity", &capacity},     {"waits", &waits},
    {"is_busy", &is_busy},           {"has_failed", &has_failed}, {"events_destroyed", &events_destroyed}};

thread_local DeviceIndex current = 0;
thread_local int kernel_depth = 0;

void raise_if_failed() { TORCH_CHECK(!has_failed, "the simulated device has failed"); }

void wait_for_device() {
  raise_if_failed();
  // A kernel's own copies to the CPU and back stand for work on the device.
  waits += kernel_depth == 0;
}

struct CountingAllocator final : c10::Allocator {
  static void release(void* context) {
    auto* room = static_cast<std::string*>(context);
    bytes_in_use -= room->size();
    delete room;
  }
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(bytes_in_use + int64_t(size) <= capacity, "the simulated device is out of memory");
    // Not zeros, which would hide a tensor that was never filled.
    auto* room = new std::string(size, 0x7f);
    bytes_in_use += size;
    return {room->data(), room, release, Device(kType, current)};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
} allocator;

void grow(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard on(storage.device());
  auto room = allocator.allocate(size);
  std::copy_n(static_cast<const char*>(storage.data()), std::min(size, storage.nbytes()), static_cast<char*>(room.get()));
  storage.set_data_ptr_noswap(std::move(room));
  storage.set_nbytes(size);
}

struct DeviceSwitch final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void** event, const Stream&, const DeviceIndex, const c10::EventFlag) const override {
    raise_if_failed();
    *event = &allocator;
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override {
    raise_if_failed();
    return !is_busy;
  }
  void destroyEvent(void*, const DeviceIndex) const noexcept override { ++events_destroyed; }
  void synchronizeEvent(void*) const override {
    raise_if_failed();
    waits += is_busy.load();
  }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeDevice(const DeviceIndex) const override { wait_for_device(); }
};

struct Backend final : at::PrivateUse1HooksInterface {
  // torch 2.6 has neither of these two to override.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(at::kCPU); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { grow(storage, size); }
} backend;

Tensor as_cpu_tensor(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  raise_if_failed();
  auto keep_alive = [tensor](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, at::dtype(tensor.dtype()));
}

Tensor copy_between(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.is_cpu() && !non_blocking) wait_for_device();
  as_cpu_tensor(target).copy_(as_cpu_tensor(source));
  return target;
}

Tensor make_strided(
    at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  auto keys = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, c10::dtype_or_default(dtype));
}

Tensor make(
    at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
    std::optional<Device> device, std::optional<bool> pins, std::optional<at::MemoryFormat> format) {
  auto shape = at::detail::empty_meta(sizes, c10::dtype_or_default(dtype), format);
  return make_strided(sizes, shape.strides(), dtype, layout, device, pins);
}

const Tensor& reshape_in_place(const Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == sizes && !format) return tensor;
  auto shape = at::detail::empty_meta(sizes, tensor.scalar_type(), format);
  size_t needed = (tensor.storage_offset() + shape.numel()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) grow(tensor.storage(), needed);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, shape.strides());
  return tensor;
}

Tensor copy_result(const Tensor& source, const Tensor& target) {
  return copy_between(source, reshape_in_place(target, source.sizes(), std::nullopt), true);
}

at::Scalar read_number(const Tensor& tensor) {
  wait_for_device();
  return as_cpu_tensor(tensor).item();
}

void run_cpu_kernel(const c10::OperatorHandle& kernel, torch::jit::Stack* stack) {
  struct InKernel {
    InKernel() { ++kernel_depth; }
    ~InKernel() { --kernel_depth; }
  } scope;
  at::native::cpu_fallback(kernel, stack);
}

const bool is_registered = (c10::SetAllocator(kType, &allocator), at::RegisterPrivateUse1HooksInterface(&backend), true);
C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceSwitch);

}  // namespace

TORCH_LIBRARY(simulated, library) {
  library.def("as_cpu_tensor", as_cpu_tensor);
  library.def("read", [](std::string gauge) { return gauges.at(gauge)->load(); });
  library.def("write", [](std::string gauge, int64_t value) { gauges.at(gauge)->store(value); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>());
}

// What makes, moves or views memory cannot go through the CPU's kernels.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", reshape_in_place);
  library.impl("_copy_from", copy_between);
  library.impl("_copy_from_and_resize", copy_result);
  library.impl("_local_scalar_dense", read_number);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  // As with CUDA, a tensor's `data` may be replaced with a CPU tensor.
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
}
