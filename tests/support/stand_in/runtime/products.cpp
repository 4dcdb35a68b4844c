// cuBLAS and cuBLASLt. A matrix product computes nothing, and takes its time on its stream's clock.
#include "state.h"

namespace {
constexpr int kSuccess = 0, kBatchCountAttribute = 5;
using Pointer = const void*;

struct Handle {
  cudaStream_t stream = nullptr;
};

struct Layout {
  uint64_t rows, columns;
  int batch = 1;
};

int multiply(cudaStream_t stream, double m, double n, double k, int batch = 1) {
  Call call("product");
  state().totals["flops"] += 2 * m * n * k * batch;
  occupy(stream, 2 * m * n * k * batch / state().flop_rate);
  return kSuccess;
}
}  // namespace

// For work that is no cuBLAS product, such as attention.
EXPORT void stand_in_compute(double flops) { multiply(nullptr, flops / 2, 1, 1); }

EXPORT int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return kSuccess;
}

EXPORT int cublasLtCreate(Handle** handle) { return cublasCreate_v2(handle); }

EXPORT int cublasSetStream_v2(Handle* handle, cudaStream_t stream) {
  handle->stream = stream;
  return kSuccess;
}

#define PRODUCT(name)                                                   \
  EXPORT int name(Handle* handle, int, int, int m, int n, int k, ...) { \
    return multiply(handle->stream, m, n, k);                           \
  }
PRODUCT(cublasGemmEx) PRODUCT(cublasSgemmEx) PRODUCT(cublasSgemm_v2) PRODUCT(cublasDgemm_v2)

EXPORT int cublasSgemv_v2(Handle* handle, int, int m, int n, ...) {
  return multiply(handle->stream, m, n, 1);
}

EXPORT int cublasSgemmStridedBatched(Handle* handle, int, int, int m, int n, int k, Pointer,
                                     Pointer, int, long, Pointer, int, long, Pointer,
                                     Pointer, int, long, int batch) {
  return multiply(handle->stream, m, n, k, batch);
}

EXPORT int cublasGemmStridedBatchedEx(Handle* handle, int, int, int m, int n, int k, Pointer,
                                      Pointer, int, int, long, Pointer, int, int, long, Pointer,
                                      Pointer, int, int, long, int batch, ...) {
  return multiply(handle->stream, m, n, k, batch);
}

EXPORT int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns, long) {
  *layout = new Layout{rows, columns};
  return kSuccess;
}

EXPORT int cublasLtMatrixLayoutSetAttribute(Layout* layout, int name, Pointer value, size_t) {
  if (name == kBatchCountAttribute) layout->batch = *(const int*)value;
  return kSuccess;
}

EXPORT int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return kSuccess;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(Pointer, Pointer, Pointer, Pointer, Pointer, Pointer,
                                          Pointer, int, Pointer, int* found) {
  *found = 1;
  return kSuccess;
}

EXPORT int cublasLtMatmul(Pointer, Pointer, Pointer, Pointer, Layout* a, Pointer, Layout*, Pointer,
                          Pointer, Layout*, Pointer, Layout* result, Pointer, Pointer, size_t,
                          cudaStream_t stream) {
  double k = a->rows * a->columns / result->rows;  // whether or not A is transposed
  return multiply(stream, result->rows, result->columns, k, result->batch);
}

#define IGNORED(name) \
  EXPORT int name(...) { return kSuccess; }
IGNORED(cublasDestroy_v2) IGNORED(cublasSetWorkspace_v2) IGNORED(cublasSetSmCountTarget)
IGNORED(cublasGetMathMode) IGNORED(cublasSetMathMode)
IGNORED(cublasGetPointerMode_v2) IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSdot_v2) IGNORED(cublasDotEx)
IGNORED(cublasLtMatmulDescCreate) IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulDescDestroy) IGNORED(cublasLtMatmulPreferenceCreate)
IGNORED(cublasLtMatmulPreferenceSetAttribute) IGNORED(cublasLtMatmulPreferenceDestroy)
