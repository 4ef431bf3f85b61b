// The simulated card, and what Python reads of it through ctypes.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

inline size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  return text && *text ? atol(text) : otherwise;
}

// An H100's 80 GiB.
inline size_t total_bytes() { return setting("SIMULATED_GPU_GB", 85) * 1000000000; }

// Larger copies are left out. See `LARGEST` in __init__.py.
inline size_t largest_copy() {
  static const size_t elements = setting("SIMULATED_GPU_LARGEST", 0);
  return elements ? std::max(elements, size_t(1) << 19) * 8 : SIZE_MAX;
}

inline thread_local int current_card = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
// While set, this thread's copies and collectives move no data.
inline thread_local bool without_values = false;

extern "C" {
extern size_t launches, launches_with_gil, waits, pinned_bytes;
}
