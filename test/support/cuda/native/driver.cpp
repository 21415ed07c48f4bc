// CUDA's driver API, through which Triton and torch's jiterator load and launch kernels, and NVRTC.
#include <cuda.h>

#include <cstring>

#include "stand_in.h"

namespace {

int dummy_handle;

template <class Handle> CUresult give_handle(Handle *handle) {
  *handle = (Handle)&dummy_handle;
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current_device(), CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = nullptr;
  return stand_in_books.has_context[current_device()] ? give_handle(context) : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  stand_in_books.has_context[device] = true;
  return give_handle(context);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = stand_in_books.has_context[device];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  return *value = device_attribute(attribute), CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  return *text = cudaGetErrorString((cudaError_t)error), CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr pointer) {
  cudaPointerAttributes attributes;
  cudaPointerGetAttributes(&attributes, (void *)pointer);
  *(CUdeviceptr *)value = pointer;
  return attributes.type == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *) { return use_current_device(), give_handle(module); }
CUresult cuModuleLoadData(CUmodule *module, const void *) { return cuModuleLoad(module, ""); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *) { return give_handle(function); }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void **, void **) {
  return (CUresult)launch(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction, void **, void **) {
  return (CUresult)launch(config->hStream);
}

int nvrtcVersion(int *major, int *minor) { return *major = CUDA_VERSION / 1000, *minor = 0, 0; }
int nvrtcGetCUBINSize(void *, size_t *size) { return *size = 1, 0; }
int nvrtcGetPTXSize(void *, size_t *size) { return *size = 1, 0; }
}
