/* Products by cuBLASLt. Its matrices are column-major, so it computes the transpose: y' x'. */
#include "gpu.h"

#define BLAS(call) GPU_CHECK(cublasStatus_t, cublasLtGetStatusString, call)
#define SET(kind, object, name, value) \
  BLAS(cublasLt##kind##SetAttribute(object, name, &(value), sizeof(value)))

enum {
  MOST_BATCHES = 65535, /* Kernels count them along an axis of the grid that ends there. */
  MOST_WORKSPACE_BYTES = 32 << 20, /* As NVIDIA advises for Hopper. */
  LEAST_ALIGNMENT = 16,            /* Of any buffer. */
};

typedef struct {
  gpu_plan base;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t x, y, result;
  cublasLtMatmulPreference_t preference;
  cublasLtMatmulHeuristicResult_t choice;
} plan;

static void release(void *own) {
  const plan *p = own;
  if (p->operation) cublasLtMatmulDescDestroy(p->operation);
  if (p->x) cublasLtMatrixLayoutDestroy(p->x);
  if (p->y) cublasLtMatrixLayoutDestroy(p->y);
  if (p->result) cublasLtMatrixLayoutDestroy(p->result);
  if (p->preference) cublasLtMatmulPreferenceDestroy(p->preference);
}

static int64_t size_of(int64_t dtype) { return dtype == TRM_FLOAT32 ? 4 : 2; }

static const char *describe(cublasLtMatrixLayout_t *out, int64_t dtype, int32_t batch, int64_t rows,
                            int64_t columns, const trm_gpu_matrix *m) {
  cudaDataType type = dtype == TRM_FLOAT32   ? CUDA_R_32F
                      : dtype == TRM_FLOAT16 ? CUDA_R_16F
                                             : CUDA_R_16BF;
  BLAS(cublasLtMatrixLayoutCreate(out, type, (uint64_t)(m->is_transposed ? rows : columns),
                                  (uint64_t)(m->is_transposed ? columns : rows), m->leading));
  if (batch == 1) return NULL;
  SET(MatrixLayout, *out, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  SET(MatrixLayout, *out, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, m->batch_stride);
  return NULL;
}

static uint32_t alignment_of(int64_t dtype, const trm_gpu_matrix *m) {
  uint32_t bits = (uint32_t)((m->offset | m->batch_stride) * size_of(dtype)) | LEAST_ALIGNMENT;
  return bits & -bits;
}

static const char *choose(trm_gpu *gpu, plan *p, const trm_gpu_product *product,
                          const trm_gpu_matrix *result) {
  const uint64_t workspace = MOST_WORKSPACE_BYTES;
  /* Partial sums are not kept in a narrow result. */
  const uint32_t schemes = product->result_dtype == TRM_FLOAT32
                               ? CUBLASLT_REDUCTION_SCHEME_MASK
                               : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  const uint32_t alignments[] = {alignment_of(product->dtype, &product->y),
                                 alignment_of(product->dtype, &product->x),
                                 alignment_of(product->result_dtype, result)};
  int found = 0;
  BLAS(cublasLtMatmulPreferenceCreate(&p->preference));
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments[0]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments[1]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments[2]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments[2]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
  cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(gpu->blas, p->operation, p->y, p->x, p->result, p->result,
                                     p->preference, 1, &p->choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED && status)
    return gpu_failure("cuBLASLt's heuristic failed: %s", cublasLtGetStatusString(status));
  if (!status && found) gpu_accept_plan(gpu, &p->base, p->choice.workspaceSize);
  return NULL;
}

static const char *make_plan(trm_gpu *gpu, const trm_gpu_product *product) {
  /* The heuristic only looks at how this is aligned. */
  const void *bias = product->has_bias ? (const void *)LEAST_ALIGNMENT : NULL;
  const trm_gpu_matrix result = {0, product->n, product->batch > 1 ? product->m * product->n : 0};
  const int32_t batch = (int32_t)product->batch,
                turns[] = {product->y.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                           product->x.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
  const uint32_t epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  bool is_tf32 = product->allows_tf32 && product->dtype == TRM_FLOAT32;
  plan *p;
  if (!gpu->blas) BLAS(cublasLtCreate(&gpu->blas));
  TRY(gpu_add_plan(gpu, product, sizeof *product, sizeof *p, release, (void **)&p));
  BLAS(cublasLtMatmulDescCreate(
      &p->operation, is_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_TRANSA, turns[0]);
  SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_TRANSB, turns[1]);
  SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  if (bias) SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  TRY(describe(&p->x, product->dtype, batch, product->m, product->k, &product->x));
  TRY(describe(&p->y, product->dtype, batch, product->k, product->n, &product->y));
  TRY(describe(&p->result, product->result_dtype, batch, product->m, product->n, &result));
  return choose(gpu, p, product, &result);
}

/* The call that starts at this matrix of the batch. */
static trm_gpu_product piece_of(const trm_gpu_product *product, int64_t first) {
  trm_gpu_product piece = *product;
  piece.batch = product->batch - first < MOST_BATCHES ? product->batch - first : MOST_BATCHES;
  return piece;
}

const char *gpu_plan_product(trm_gpu *gpu, const trm_gpu_product *product, bool *out_found) {
  *out_found = true;
  for (int64_t first = 0; first < product->batch; first += MOST_BATCHES) {
    trm_gpu_product piece = piece_of(product, first);
    if (!gpu_find_plan(gpu, &piece, sizeof piece)) TRY(make_plan(gpu, &piece));
    *out_found &= gpu_find_plan(gpu, &piece, sizeof piece)->is_found;
  }
  return NULL;
}

static const char *start_of(const void *buffer, int64_t dtype, const trm_gpu_matrix *m,
                            int64_t first) {
  return (const char *)buffer + (m->offset + first * m->batch_stride) * size_of(dtype);
}

const char *gpu_multiply(trm_gpu *gpu, const trm_gpu_product *product, void *const *buffers) {
  static const float one = 1, zero = 0;
  TRY(gpu_need_workspace(gpu));
  for (int64_t first = 0; first < product->batch; first += MOST_BATCHES) {
    trm_gpu_product piece = piece_of(product, first);
    const plan *p = (const plan *)gpu_find_plan(gpu, &piece, sizeof piece);
    const char *x = start_of(buffers[0], piece.dtype, &piece.x, first),
               *y = start_of(buffers[1], piece.dtype, &piece.y, first);
    char *result = (char *)buffers[2 + piece.has_bias] +
                   first * piece.m * piece.n * size_of(piece.result_dtype);
    if (piece.has_bias)
      SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, buffers[2]);
    BLAS(cublasLtMatmul(gpu->blas, p->operation, &one, y, p->y, x, p->x, &zero, result, p->result,
                        result, p->result, &p->choice.algo, gpu->workspace, gpu->workspace_bytes,
                        gpu->stream));
  }
  return NULL;
}
