// The device's memory is host memory. A page that nobody touches costs nothing, so a model can have its real size.
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"
#include "stubs.h"

size_t pinned_bytes;

struct Allocation {
  size_t size;
  cudaMemoryType type;
  int card;
};

// Never destroyed, because torch frees memory while the process exits.
static auto& allocations = *new std::map<const char*, Allocation>;
static std::mutex mutex;
static size_t device_bytes;

static size_t& bytes_of(cudaMemoryType type) { return type == cudaMemoryTypeDevice ? device_bytes : pinned_bytes; }

static Allocation find(const void* pointer) {
  std::lock_guard<std::mutex> lock(mutex);
  auto after = allocations.upper_bound((const char*)pointer);
  if (after != allocations.begin()) {
    auto& [start, allocation] = *--after;
    if ((const char*)pointer < start + allocation.size) return allocation;
  }
  return {0, cudaMemoryTypeUnregistered, -1};
}

static cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  std::lock_guard<std::mutex> lock(mutex);
  if (type == cudaMemoryTypeDevice && device_bytes + size > total_bytes()) return last_error = cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  bytes_of(type) += size;
  allocations[(char*)*pointer] = {size, type, current_card};
  return cudaSuccess;
}

static bool has_values(size_t size) { return !without_values && size <= largest_copy(); }

IGNORE(cuMemMap)
IGNORE(cuMemSetAccess)
IGNORE(cudaHostRegister)
IGNORE(cudaHostUnregister)
IGNORE(cudaMemcpyToSymbol)

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, cudaMemoryTypeHost); }

cudaError_t cudaFree(void* pointer) {
  std::lock_guard<std::mutex> lock(mutex);
  if (auto found = allocations.find((char*)pointer); found != allocations.end()) {
    bytes_of(found->second.type) -= found->second.size;
    munmap(pointer, found->second.size + 1);
    allocations.erase(found);
  }
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_bytes();
  *free = *total - device_bytes;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  if (has_values(size)) memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  waits++;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  if (has_values(size)) memset(to, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  Allocation allocation = find(pointer);
  out->type = allocation.type;
  out->device = allocation.card;
  out->devicePointer = out->hostPointer = (void*)pointer;
  return cudaSuccess;
}

// Expandable segments: a range of addresses is one mapping, and a handle to pages is their size.
int cuMemAddressReserve(void** pointer, size_t size, size_t, void*, unsigned long long) {
  std::lock_guard<std::mutex> lock(mutex);
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  allocations[(char*)*pointer] = {size, cudaMemoryTypeDevice, current_card};
  return cudaSuccess;
}

int cuMemAddressFree(void* pointer, size_t size) {
  std::lock_guard<std::mutex> lock(mutex);
  allocations.erase((char*)pointer);
  return munmap(pointer, size);
}

int cuMemCreate(size_t* handle, size_t size, const void*, unsigned long long) {
  std::lock_guard<std::mutex> lock(mutex);
  if (device_bytes + size > total_bytes()) return cudaErrorMemoryAllocation;
  device_bytes += *handle = size;
  return cudaSuccess;
}

int cuMemRelease(size_t handle) {
  std::lock_guard<std::mutex> lock(mutex);
  device_bytes -= handle;
  return cudaSuccess;
}

int cuMemUnmap(void* pointer, size_t size) { return madvise(pointer, size, MADV_DONTNEED); }

// Triton's launchers refuse a CPU tensor through this.
int cuPointerGetAttribute(size_t* device_pointer, int, size_t pointer) {
  *device_pointer = pointer;
  return find((void*)pointer).size ? cudaSuccess : cudaErrorInvalidValue;
}
}
