/* cuBLASLt. */
#include <cublasLt.h>

#include "elements.h"

enum { WORKSPACE_BYTES = 4096 };

typedef struct {
  cudaDataType type;
  int32_t batch;
  int64_t rows, columns, leading, batch_stride;
} layout;

typedef struct {
  int32_t transposes[2];
  uint32_t epilogue;
  const void *bias;
} operation;

typedef struct {
  operation how;
  layout a, b, d;
  const void *a_data, *b_data;
  float *d_data;
} product;

static void *copy_of(const void *data, size_t bytes) { return memcpy(malloc(bytes), data, bytes); }

#define SET(field) (MUST(bytes == sizeof(field)), memcpy(&(field), value, bytes))

const char *cublasLtGetStatusString(cublasStatus_t status) {
  return status ? "a simulated error" : "no error";
}
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return *handle = malloc(1), 0; }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return free(handle), 0; }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t own) { return free(own), 0; }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t own) { return free(own), 0; }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t own) {
  return free(own), 0;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *out, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  MUST((compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32) &&
       scale == CUDA_R_32F);
  return *out = copy_of(&(operation){0}, sizeof(operation)), 0;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t own,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
  operation *how = (operation *)own;
  if (name == CUBLASLT_MATMUL_DESC_EPILOGUE)
    SET(how->epilogue);
  else if (name == CUBLASLT_MATMUL_DESC_BIAS_POINTER)
    SET(how->bias);
  else
    SET(how->transposes[name == CUBLASLT_MATMUL_DESC_TRANSB]);
  return 0;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *out, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  MUST(rows && columns && leading >= (int64_t)rows);
  return *out =
             copy_of(&(layout){type, 1, (int64_t)rows, (int64_t)columns, leading}, sizeof(layout)),
         0;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t own,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t bytes) {
  if (name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
    SET(((layout *)own)->batch);
  else
    SET(((layout *)own)->batch_stride);
  return 0;
}

/* A preference is the four alignments, which its algorithm then needs. */
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *out) {
  return *out = copy_of((uint32_t[]){256, 256, 256, 256}, sizeof(uint32_t[4])), 0;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t own,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void *value, size_t bytes) {
  uint64_t workspace;
  uint32_t schemes;
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    SET(workspace);
  else if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    SET(schemes);
  else
    SET(((uint32_t *)own)[name - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]);
  return 0;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t how,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int *count) {
  MUST(handle && how && c == d && wanted == 1 && ((layout *)a)->type == ((layout *)b)->type);
  MUST(((layout *)d)->type == CUDA_R_32F || ((layout *)d)->type == ((layout *)a)->type);
  if (((operation *)how)->bias && has_fault("epilogue")) return CUBLAS_STATUS_NOT_SUPPORTED;
  results[0].workspaceSize = WORKSPACE_BYTES;
  memcpy(&results[0].algo, preference, sizeof(uint32_t[4]));
  return *count = 1, 0;
}

static float at(const layout *m, const void *data, bool is_transposed, int64_t batch, int64_t row,
                int64_t column) {
  return element(m->type, data,
                 batch * m->batch_stride +
                     (is_transposed ? row * m->leading + column : column * m->leading + row));
}

static void multiply(const void *data) {
  const product *p = data;
  const int32_t *turns = p->how.transposes;
  int64_t depth = turns[0] ? p->a.rows : p->a.columns;
  MUST(p->d.rows == (turns[0] ? p->a.columns : p->a.rows) &&
       p->d.columns == (turns[1] ? p->b.rows : p->b.columns));
  MUST(depth == (turns[1] ? p->b.columns : p->b.rows) && p->a.batch == p->d.batch &&
       p->b.batch == p->d.batch);
  for (int64_t batch = 0; batch < p->d.batch; batch++)
    for (int64_t column = 0; column < p->d.columns; column++)
      for (int64_t row = 0; row < p->d.rows; row++) {
        double sum = p->how.epilogue == CUBLASLT_EPILOGUE_BIAS
                         ? element(p->d.type, on_host(p->how.bias), row)
                         : 0;
        for (int64_t k = 0; k < depth; k++)
          sum += (double)at(&p->a, p->a_data, turns[0], batch, row, k) *
                 at(&p->b, p->b_data, turns[1], batch, k, column);
        set_element(p->d.type, p->d_data, batch * p->d.batch_stride + column * p->d.leading + row,
                    (float)sum);
      }
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t how, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace, size_t bytes,
                              cudaStream_t stream) {
  uint32_t alignments[4];
  memcpy(alignments, algorithm, sizeof alignments);
  MUST(handle && *(const float *)alpha == 1 && !*(const float *)beta && c == d &&
       c_layout == d_layout);
  MUST(bytes >= WORKSPACE_BYTES && bytes_at(workspace) >= bytes &&
       ((layout *)d_layout)->batch <= UINT16_MAX);
  MUST(!((uintptr_t)a % alignments[0] | (uintptr_t)b % alignments[1] |
         (uintptr_t)d % alignments[3] | (uintptr_t)on_host(workspace) % 256));
  product p = {*(operation *)how, *(layout *)a_layout, *(layout *)b_layout, *(layout *)d_layout,
               on_host(a),        on_host(b),          on_host(d)};
  MUST((uintptr_t)p.how.bias % 16 == 0);
  return enqueue(stream, multiply, &p, sizeof p) ? 0 : CUBLAS_STATUS_EXECUTION_FAILED;
}
