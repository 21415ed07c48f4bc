// The parts of a device that torch wants in C++: a guard, allocators, generators and `empty`.
// Device memory is host memory. Everything else is in npu.py.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using namespace c10;

namespace {

constexpr DeviceType NPU = DeviceType::PrivateUse1;
constexpr int CARDS = 2, PINNED = CARDS;
thread_local DeviceIndex current = 0;

struct Books {
  std::mutex lock;
  std::map<const char *, std::pair<int, size_t>> blocks;
  long long used[CARDS + 1] = {}, peak[CARDS + 1] = {};
} &books = *new Books;

void release(void *data) {
  std::lock_guard guard(books.lock);
  auto block = books.blocks.extract((char *)data).mapped();
  books.used[block.first] -= block.second;
  std::free(data);
}

struct Pool : Allocator {
  explicit Pool(bool pinned) : pinned(pinned) {}
  DataPtr allocate(size_t size) override {
    int pool = pinned ? PINNED : current;
    std::lock_guard guard(books.lock);
    void *data = std::aligned_alloc(64, size / 64 * 64 + 64);
    std::memset(data, 0xff, size);
    books.blocks[(char *)data] = {pool, size};
    books.peak[pool] = std::max(books.peak[pool], books.used[pool] += size);
    return {data, data, release, pinned ? Device(kCPU) : Device(NPU, current)};
  }
  void copy_data(void *to, const void *from, size_t size) const override { std::memcpy(to, from, size); }
  bool pinned;
} cards(false), pinned(true);

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return NPU; }
  DeviceIndex deviceCount() const noexcept override { return CARDS; }
  Device getDevice() const override { return {NPU, current}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < CARDS, "no such card");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    return setDevice(device), old;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void **, const Stream &, DeviceIndex, EventFlag) const override {}
  void block(void *, const Stream &) const override {}
};

struct CardGenerator : at::CPUGeneratorImpl {
  explicit CardGenerator(DeviceIndex index) {
    device_ = Device(NPU, index < 0 ? current : index);
    key_set_ = DispatchKeySet(DispatchKey::PrivateUse1);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator *getPinnedMemoryAllocator() const override { return &pinned; }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<CardGenerator>(index); }
  bool isPinnedPtr(const void *data) const override {
    std::lock_guard guard(books.lock);
    auto block = books.blocks.find((const char *)data);
    return block != books.blocks.end() && block->second.first == PINNED;
  }
};

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  TORCH_CHECK_TYPE(dtype_or_default(type) != kDouble, "this card has no float64");
  DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &cards, DispatchKeySet(DispatchKey::PrivateUse1), dtype_or_default(type));
}

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  TORCH_CHECK_TYPE(dtype_or_default(type) != kDouble, "this card has no float64");
  DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &cards, DispatchKeySet(DispatchKey::PrivateUse1), dtype_or_default(type), format);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

}  // namespace

extern "C" {
void install() {
  impl::registerDeviceGuard(NPU, new Guard);
  SetAllocator(NPU, &cards);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}
int current_card() { return current; }
void choose_card(int index) { current = index; }
long long peak_bytes(int index) { return books.peak[index]; }
}
