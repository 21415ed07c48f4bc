// The CUDA runtime without a GPU. Device memory is host memory, and all work is done at once.
// The rules of stream capture follow NVIDIA's documentation. They were not observed on a driver.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "stand_in.h"

Books stand_in_books = {.total_bytes = {80L << 30, 80L << 30}};

namespace {

Books &books = stand_in_books;

struct Block {
  size_t size;
  cudaMemoryType type;
  int device;
};

struct Stream {
  int device;
};

struct Capture {
  Stream *stream = nullptr;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool invalid;
  unsigned long long id = 0;
  size_t nodes;
} capture;

struct CallConfiguration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

// Never destroyed, as torch frees memory while the process exits.
auto &blocks = *new std::map<const char *, Block>;
auto &blocks_lock = *new std::mutex;
char last_cause[200];
int dummy_handle;

thread_local int device = 0;
thread_local bool python_gives_values = false;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local CallConfiguration configuration;

template <class Handle> cudaError_t give_handle(Handle *handle) {
  *handle = (Handle)&dummy_handle;
  return cudaSuccess;
}

cudaError_t fail(cudaError_t error, const char *cause) {
  snprintf(last_cause, sizeof last_cause, "%s", cause);
  return last_error = error;
}

bool is_captured(void *stream) { return capture.stream && stream == capture.stream; }

cudaError_t break_capture(const char *call) {
  if (!capture.stream) return cudaSuccess;
  capture.invalid = true;
  return fail(cudaErrorStreamCaptureUnsupported, call);
}

// For the calls that the documentation names "potentially unsafe". The modes say who may make them.
cudaError_t unsafe_in_capture(const char *call) {
  if (thread_mode == cudaStreamCaptureModeRelaxed || capture.mode == cudaStreamCaptureModeRelaxed)
    return cudaSuccess;
  bool own = capture.thread == std::this_thread::get_id();
  bool global = capture.mode == cudaStreamCaptureModeGlobal && thread_mode == capture.mode;
  return own || global ? break_capture(call) : cudaSuccess;
}

Block block_of(const void *pointer) {
  std::lock_guard guard(blocks_lock);
  auto found = blocks.upper_bound((const char *)pointer);
  if (found != blocks.begin() && (--found, pointer < found->first + found->second.size))
    return found->second;
  return {0, cudaMemoryTypeUnregistered, -1};
}

void *allocate(size_t size, cudaMemoryType type) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *memory = (char *)mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (size <= 2 << 20) memset(memory, 0xff, size);  // NaN, for whatever reads before it writes.
  std::lock_guard guard(blocks_lock);
  blocks[memory] = {size, type, use_current_device()};
  if (type == cudaMemoryTypeDevice) books.used_bytes[device] += size;
  return memory;
}

cudaError_t release(void *memory, const char *call) {
  if (!memory) return use_current_device(), cudaSuccess;
  if (cudaError_t error = unsafe_in_capture(call)) return error;
  std::lock_guard guard(blocks_lock);
  Block block = blocks.extract((char *)memory).mapped();
  if (block.type == cudaMemoryTypeDevice) books.used_bytes[block.device] -= block.size;
  munmap(memory, block.size + 1);
  return cudaSuccess;
}

cudaError_t enqueue(void *stream) {
  use_current_device();
  if (!is_captured(stream)) {
    ++books.launches;
    // The default stream waits for all others, so it would have to join the capture.
    return stream ? cudaSuccess : unsafe_in_capture("work on the default stream");
  }
  ++capture.nodes;
  return capture.invalid ? last_error = cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t wait_for(const char *call) {
  ++books.synchronisations;
  return unsafe_in_capture(call);
}

cudaError_t copy(void *to, const void *from, size_t size, void *stream) {
  cudaMemoryType target = block_of(to).type, source = block_of(from).type;
  if (is_captured(stream) && !(target && source)) return break_capture("a copy of pageable memory");
  bool to_host = target != cudaMemoryTypeDevice, from_host = source != cudaMemoryTypeDevice;
  books.uploads += from_host && !to_host;
  books.downloads += to_host && !from_host;
  if (!is_captured(stream)) {
    // Inside an op the source has no values yet. Zero is a count or a status that does no harm.
    if (!python_gives_values) memmove(to, from, size);
    else if (to_host) memset(to, 0, size);
  }
  return enqueue(stream);
}

}  // namespace

int current_device() { return device; }

int use_current_device() {
  books.has_context[device] = true;
  return device;
}

cudaError_t launch(void *stream) {
  if (!python_gives_values) return fail(cudaErrorNotSupported, "no op gives this kernel's values");
  if (stream && ((Stream *)stream)->device != device)
    return fail(cudaErrorInvalidResourceHandle, "the stream belongs to another device");
  return enqueue(stream);
}

// Those of an H100, but for a small cache, which Triton fills whenever it times a kernel.
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
    case cudaDevAttrL2CacheSize: return 1 << 16;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

extern "C" {

// For Python.

bool stand_in_give_values(bool on) { return std::swap(python_gives_values, on), on; }
bool stand_in_is_capturing() { return capture.stream; }
bool stand_in_captures(void *stream) { return is_captured(stream); }

// Errors and versions.

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorName(cudaError_t) { return "cudaError"; }

const char *cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  text = error == cudaErrorStreamCaptureUnsupported   ? "operation not permitted when stream is capturing"
         : error == cudaErrorStreamCaptureInvalidated ? "operation failed due to a previous error during capture"
                                                      : "the stand-in refuses";
  return (text += std::string(": ") + last_cause).c_str();
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Devices.

cudaError_t cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible || strchr(visible, ',') ? DEVICES : *visible && *visible != '-';
  return *count ? cudaSuccess : fail(cudaErrorNoDevice, "no device is visible");
}

cudaError_t cudaGetDevice(int *index) { return *index = device, cudaSuccess; }

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= DEVICES) return fail(cudaErrorInvalidDevice, "there is no such device");
  device = index;
  use_current_device();  // As since CUDA 12.
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  return *value = device_attribute(attribute), cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int one, int other) { return *can = one != other, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
  cudaDeviceProp &p = *properties = {};
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  strcpy(p.name, "CUDA stand-in (no GPU)");
  p.uuid.bytes[0] = visible && !index ? atoi(visible) : index;
  p.totalGlobalMem = books.total_bytes[index];
  p.unifiedAddressing = true;
  p.major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  p.multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  p.warpSize = device_attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.regsPerBlock = p.regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  p.sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; ++axis) {
    p.maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void **memory, size_t size) {
  if (cudaError_t error = unsafe_in_capture("cudaMalloc")) return error;
  if (books.used_bytes[device] + (long)size > books.total_bytes[device]) return last_error = cudaErrorMemoryAllocation;
  return *memory = allocate(size, cudaMemoryTypeDevice), cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned) {
  if (cudaError_t error = unsafe_in_capture("cudaHostAlloc")) return error;
  return *memory = allocate(size, cudaMemoryTypeHost), cudaSuccess;
}

cudaError_t cudaFree(void *memory) { return release(memory, "cudaFree"); }
cudaError_t cudaFreeHost(void *memory) { return release(memory, "cudaFreeHost"); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *total = books.total_bytes[use_current_device()];
  *free = *total - books.used_bytes[device];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
  Block block = block_of(pointer);
  *attributes = {block.type, block.device, (void *)pointer, (void *)pointer};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  return copy(to, from, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t size, cudaStream_t stream) {
  return copy(to, from, size, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind) {
  if (cudaError_t error = wait_for("cudaMemcpy")) return error;
  return copy(to, from, size, nullptr);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  if (!python_gives_values && !is_captured(stream)) memset(to, value, size);
  return enqueue(stream);
}

// Kernels.

void **__cudaRegisterFatBinary(void *) { return (void **)&dummy_handle; }
cudaError_t __cudaGetKernel(void **kernel, const void *) { return give_handle(kernel); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return configuration = {grid, block, shared, stream}, 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
  *grid = configuration.grid, *block = configuration.block;
  *shared = configuration.shared, *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void *, dim3, dim3, void **, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **) { return launch(config->stream); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
  *attributes = {};
  attributes->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  attributes->maxDynamicSharedSizeBytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
  return *blocks = 4, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
  return *blocks = 4, cudaSuccess;
}

// Streams and events.

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
  ++books.streams;
  // torch keeps tags in the low bits of a stream's address.
  return *stream = (cudaStream_t) new (aligned_alloc(64, 64)) Stream{use_current_device()}, cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return use_current_device(), give_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventQuery(cudaEvent_t) { return unsafe_in_capture("cudaEventQuery"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for("cudaEventSynchronize"); }

// So long that whoever times a kernel is content with few runs.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) { return *milliseconds = 500, cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  use_current_device();
  return is_captured(stream) ? break_capture("cudaStreamSynchronize") : wait_for("cudaStreamSynchronize");
}

cudaError_t cudaDeviceSynchronize() {
  ++books.synchronisations;
  bool captured = capture.stream && capture.stream->device == device;
  return use_current_device(), captured ? break_capture("cudaDeviceSynchronize") : cudaSuccess;
}

// Graphs. There is one capture at a time, on one stream.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
  return std::swap(thread_mode, *mode), cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (capture.stream) return fail(cudaErrorIllegalState, "another capture is under way");
  capture = {(Stream *)stream, mode, std::this_thread::get_id(), false, capture.id + 1, 0};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  if (!is_captured(stream)) return fail(cudaErrorIllegalState, "the stream is not capturing");
  capture.stream = nullptr;
  *graph = nullptr;
  if (capture.invalid) return last_error = cudaErrorStreamCaptureInvalidated;
  ++books.captures;
  return give_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  *status = !is_captured(stream) ? cudaStreamCaptureStatusNone
            : capture.invalid    ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
  if (id) *id = capture.id;
  if (graph) give_handle(graph);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t *, size_t *count) { return *count = capture.nodes, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *graph, cudaGraph_t, unsigned long long) { return give_handle(graph); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return use_current_device(), ++books.replays, cudaSuccess; }

// Destroying any graph breaks a capture that is under way: pytorch/pytorch#161037.
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return unsafe_in_capture("cudaGraphExecDestroy"); }
}
