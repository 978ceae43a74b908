// Gives a CPU build of torch a "cuda" device whose memory is the host's. It must be loaded before torch is imported.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <bit>
#include <cstring>
#include <map>
#include <mutex>

extern "C" {
int64_t strict_used = 0, strict_peak = 0, strict_capacity = 0, strict_allocations = 0, strict_hollow = 0;
int64_t strict_pinned = 0, strict_pinned_peak = 0;
}

namespace {
using namespace c10;
const Device GPU(kCUDA, 0);
const DispatchKeySet KEYS(DispatchKey::CUDA);
const int64_t MAPPED = 1 << 16;  // a hollow block of this size is only a range of addresses

struct Block {
  int64_t size, number;
};
auto& blocks = *new std::map<uint64_t, Block>;  // never destroyed, since tensors outlive this library's statics
auto& pinned_blocks = *new std::map<uint64_t, int64_t>;
auto& lock = *new std::mutex;

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

struct Memory : Allocator {
  static void release(void* start) {
    std::lock_guard held(lock);
    int64_t size = blocks.extract(uint64_t(start)).mapped().size;
    strict_used -= size;
    if (strict_hollow && size >= MAPPED) munmap(start, size);
    else free(start);
  }

  DataPtr allocate(size_t wanted) override {
    std::lock_guard held(lock);
    int64_t size = wanted;
    TORCH_CHECK_WITH(OutOfMemoryError, strict_used + size <= strict_capacity, "CUDA out of memory.");
    if (!size) return {nullptr, GPU};
    // Bytes of 0xff are NaN, so that reading what was never written shows. Hollow memory reads as 0.
    void* start = strict_hollow && size >= MAPPED
                      ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                      : memset(aligned_alloc(64, (size + 127) / 64 * 64), strict_hollow ? 0 : 0xff, size);
    blocks[uint64_t(start)] = {size, ++strict_allocations};
    strict_peak = std::max(strict_peak, strict_used += size);
    return {start, start, release, GPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} memory;
REGISTER_ALLOCATOR(kCUDA, &memory)

// Pinned host memory is counted as torch's own allocator takes it, with each block rounded up to a power of two.
struct Pinned : Allocator {
  static void release(void* start) {
    std::lock_guard held(lock);
    int64_t size = pinned_blocks.extract(uint64_t(start)).mapped();
    strict_pinned -= size;
    munmap(start, size);
  }

  DataPtr allocate(size_t wanted) override {
    std::lock_guard held(lock);
    if (!wanted) return {nullptr, Device(kCPU)};
    int64_t size = std::bit_ceil(wanted);
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    pinned_blocks[uint64_t(start)] = size;
    strict_pinned_peak = std::max(strict_pinned_peak, strict_pinned += size);
    return {start, start, release, Device(kCPU)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned;

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> type, std::optional<Layout>, std::optional<Device>,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, KEYS, dtype_or_default(type), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> type, std::optional<Layout>,
                         std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, dtype_or_default(type));
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
}
}  // namespace

// The number of the allocation that starts at an address, or 0 if none does.
extern "C" int64_t strict_number(uint64_t start) {
  std::lock_guard held(lock);
  auto found = blocks.find(start);
  return found == blocks.end() ? 0 : found->second.number;
}

// Whether each address that the mask admits has `size` allocated bytes.
extern "C" bool strict_allocated(const uint64_t* addresses, const bool* mask, int64_t count, int64_t size) {
  std::lock_guard held(lock);
  uint64_t start = 0, end = 0;
  for (int64_t i = 0; i < count; i++) {
    if (!mask[i] || (start <= addresses[i] && addresses[i] + size <= end)) continue;
    auto after = blocks.upper_bound(addresses[i]);
    if (after == blocks.begin()) return false;
    start = std::prev(after)->first, end = start + std::prev(after)->second.size;
    if (addresses[i] + size > end) return false;
  }
  return true;
}

// Give a storage other memory, with its contents lost. FSDP frees and refills its gathered weights so.
extern "C" void strict_resize(StorageImpl* storage, int64_t size) {
  storage->set_data_ptr_noswap(memory.allocate(size));
  storage->set_nbytes(size);
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {  // Autograd asks these which accelerator's streams to follow.
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* start) const override {
    std::lock_guard held(lock);
    return pinned_blocks.contains(uint64_t(start));
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
