// Launches, streams, events and graphs. No kernel runs: launches and the host's waits are only counted.
#include <atomic>
#include <cstring>

#include "device.h"
#include "stubs.h"

extern "C" int PyGILState_Check() __attribute__((weak));

size_t launches, launches_with_gil, waits;
static thread_local size_t own_launches;
static std::atomic<size_t> last_handle{0x1000};
static std::atomic<cudaStream_t> capturing{nullptr};

static int launch() {
  launches++;
  own_launches++;
  return cudaSuccess;
}

// A launch blocks when the device's queue is full. If it holds the GIL, no other Python thread runs until then.
static int launch_from_python() {
  launches_with_gil += PyGILState_Check && PyGILState_Check();
  return launch();
}

static int wait_for_device() {
  waits++;
  return capturing ? last_error = cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

#define LAUNCH(name) STUB(name, ()) { return launch(); }
#define WAIT(name) STUB(name, ()) { return wait_for_device(); }
#define HANDLE(name) ANSWER(name, size_t, last_handle += 64)

// Torch's kernels.
HANDLE(__cudaGetKernel)
LAUNCH(__cudaLaunchKernel)
LAUNCH(cudaLaunchKernel)
LAUNCH(cudaLaunchKernelExC)
LAUNCH(cudaLaunchCooperativeKernel)
IGNORE(cudaFuncSetAttribute)

// Triton's and Inductor's kernels.
STUB(cuLaunchKernel, ()) { return launch_from_python(); }
STUB(cuLaunchKernelEx, ()) { return launch_from_python(); }
HANDLE(cuCtxGetCurrent)
HANDLE(cuDevicePrimaryCtxRetain)
HANDLE(cuModuleLoad)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleLoadDataEx)
HANDLE(cuModuleGetFunction)
IGNORE(cuModuleUnload)
IGNORE(cuFuncSetAttribute)
IGNORE(cuFuncSetCacheConfig)
IGNORE(cuTensorMapEncodeTiled)
IGNORE(cuTensorMapEncodeIm2col)

// cuBLAS.
#define BLAS(type) \
  LAUNCH(cublas##type##gemm_v2) \
  LAUNCH(cublas##type##gemv_v2) \
  LAUNCH(cublas##type##gemmStridedBatched) \
  LAUNCH(cublas##type##dot_v2)
BLAS(S)
BLAS(D)
BLAS(C)
BLAS(Z)
LAUNCH(cublasLtMatmul)
LAUNCH(cublasGemmEx)
LAUNCH(cublasGemmStridedBatchedEx)
LAUNCH(cublasSgemmEx)
LAUNCH(cublasDotEx)
HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
IGNORE(cublasDestroy_v2)
IGNORE(cublasLtDestroy)
IGNORE(cublasSetStream_v2)
IGNORE(cublasSetWorkspace_v2)
IGNORE(cublasSetMathMode)
IGNORE(cublasGetMathMode)
IGNORE(cublasSetPointerMode_v2)
IGNORE(cublasGetPointerMode_v2)

STUB(cublasLtMatmulAlgoGetHeuristic,
     (void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count)) {
  const size_t RESULT_BYTES = 96;
  memset(results, 0, RESULT_BYTES);
  *count = 1;
  return 0;
}

// Streams and events. All work is done by the time that its call returns.
HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags)
WAIT(cudaDeviceSynchronize)
WAIT(cudaStreamSynchronize)
WAIT(cudaEventSynchronize)
IGNORE(cudaEventRecord)
IGNORE(cudaEventRecordWithFlags)
IGNORE(cudaEventQuery)
IGNORE(cudaEventDestroy)
IGNORE(cudaStreamWaitEvent)
IGNORE(cudaStreamQuery)
IGNORE(cudaStreamDestroy)
IGNORE(cudaStreamGetPriority)
ANSWER(cudaEventElapsedTime, float, 1)

// Graphs. A replay is one launch.
HANDLE(cudaGraphInstantiateWithFlags)
LAUNCH(cudaGraphLaunch)
IGNORE(cudaGraphDestroy)
IGNORE(cudaGraphExecDestroy)
IGNORE(cudaThreadExchangeStreamCaptureMode)

extern "C" {

size_t launches_of_thread() { return own_launches; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capturing = stream;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing = nullptr;
  *graph = (cudaGraph_t)(last_handle += 64);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream && stream == capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

int cuStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id) *id = (size_t)stream;
  if (graph) *graph = (cudaGraph_t)stream;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}
}
