// cuBLAS and cuSOLVER: a matrix multiplication is one launch, on the stream of its handle.
#include "stand_in.h"

struct Handle {
  void *stream = nullptr;
};

#define LAUNCHES(name) int name(Handle *handle) { return launch(handle->stream); }

extern "C" {

int cublasCreate_v2(Handle **handle) { return use_current_device(), *handle = new Handle, 0; }
int cublasSetStream_v2(Handle *handle, void *stream) { return handle->stream = stream, 0; }
int cublasLtCreate(Handle **handle) { return cublasCreate_v2(handle); }
int cusolverDnCreate(Handle **handle) { return cublasCreate_v2(handle); }

LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *, int *found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                   void *, void *, long, void *stream) {
  return launch(stream);
}
}
