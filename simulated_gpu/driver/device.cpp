// What the card says of itself: an H100.
#include "device.h"

#include <dlfcn.h>

#include <cstring>
#include <map>

#include "stubs.h"

static const int MAJOR = 9, MINOR = 0, PROCESSORS = 132;

static int cards() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : setting("SIMULATED_GPU_COUNT", 1);
}

ANSWER(cudaGetDeviceCount, int, cards())
ANSWER(cudaGetDevice, int, current_card)
ANSWER(cuCtxGetDevice, int, current_card)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cudaDeviceCanAccessPeer, int, 1)
ANSWER(cudaDriverGetVersion, int, 13020)
ANSWER(cuDriverGetVersion, int, 13020)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cuOccupancyMaxActiveClusters, int, 2)

IGNORE(cuInit)
IGNORE(cuCtxSetCurrent)
IGNORE(cuCtxGetLimit)
IGNORE(cuCtxSetLimit)
IGNORE(cudaDeviceEnablePeerAccess)
IGNORE(cudaDeviceGetPCIBusId)

// The allocator asks NVML about links between nodes, and about other processes when memory runs out.
IGNORE(nvmlInit_v2)
IGNORE(nvmlDeviceGetHandleByPciBusId_v2)
IGNORE(nvmlDeviceGetGpuFabricInfoV)
IGNORE(nvmlDeviceGetNvLinkRemoteDeviceType)
IGNORE(nvmlDeviceGetNvLinkRemotePciInfo_v2)
ANSWER(nvmlSystemGetCudaDriverVersion_v2, int, 13020)
STUB(nvmlDeviceGetComputeRunningProcesses, (void*, unsigned* count)) { return *count = 0; }

// NVRTC, which compiles some of torch's kernels as they are first used, asks for the driver's private functions.
STUB(cuGetExportTable, ()) { return cudaErrorNotSupported; }

extern "C" {

void give_values(bool wanted) { without_values = !wanted; }

cudaError_t cudaSetDevice(int index) {
  current_card = index;
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

int cuGetErrorString(int, const char** text) {
  *text = "an error of the simulated GPU";
  return 0;
}

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}

// The driver and the runtime number their attributes alike.
int cuDeviceGetAttribute(int* out, int attribute, int) {
  static const std::map<int, int> known = {
      {cudaDevAttrMaxThreadsPerBlock, 1024},
      {cudaDevAttrMaxGridDimX, 0x7fffffff},
      {cudaDevAttrMaxGridDimY, 65535},
      {cudaDevAttrMaxGridDimZ, 65535},
      {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
      {cudaDevAttrWarpSize, 32},
      {cudaDevAttrMaxRegistersPerBlock, 65536},
      {cudaDevAttrClockRate, 1980000},
      {cudaDevAttrMultiProcessorCount, PROCESSORS},
      {cudaDevAttrMemoryClockRate, 2619000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
      {cudaDevAttrComputeCapabilityMajor, MAJOR},
      {cudaDevAttrComputeCapabilityMinor, MINOR},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 233472},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, 232448},
  };
  *out = known.count(attribute) ? known.at(attribute) : 0;
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int card) {
  return cudaError_t(cuDeviceGetAttribute(out, attribute, card));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strcpy(card->name, "Simulated H100");
  card->major = MAJOR;
  card->minor = MINOR;
  card->totalGlobalMem = total_bytes();
  card->warpSize = 32;
  card->multiProcessorCount = PROCESSORS;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = 0x7fffffff;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->maxThreadsPerMultiProcessor = 2048;
  card->maxBlocksPerMultiProcessor = 32;
  card->sharedMemPerBlock = 49152;
  card->sharedMemPerBlockOptin = 232448;
  card->sharedMemPerMultiprocessor = 233472;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->l2CacheSize = 50 << 20;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = MAJOR * 10 + MINOR;
  return cudaSuccess;
}

int cuFuncGetAttribute(int* out, int attribute, void*) {
  const int MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4;
  *out = attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == NUM_REGS ? 32 : 0;
  return 0;
}

// Torch asks for some of the driver's functions by name.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (!*out) *out = (void*)+[] { return int(cudaErrorNotSupported); };
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
}
