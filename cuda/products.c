/* Products by cuBLASLt. Its matrices are column-major, so it computes the transpose: y' x'. */
#include "gpu.h"

#define BLAS(call) GPU_CHECK(cublasStatus_t, cublasLtGetStatusString, call)
#define SET(kind, object, name, value) \
  BLAS(cublasLt##kind##SetAttribute(object, name, &(value), sizeof(value)))

typedef struct {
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

/* Buffers are aligned to 16 bytes at least. */
static uint32_t alignment_of(int64_t dtype, const trm_gpu_matrix *m) {
  uint32_t bits = (uint32_t)((m->offset | m->batch_stride) * size_of(dtype)) | 16;
  return bits & -bits;
}

static const char *choose(trm_gpu *gpu, plan *p, const trm_gpu_product *product,
                          const trm_gpu_matrix *result) {
  const uint64_t workspace = GPU_WORKSPACE_BYTES;
  const uint32_t alignments[] = {alignment_of(product->dtype, &product->y),
                                 alignment_of(product->dtype, &product->x),
                                 alignment_of(TRM_FLOAT32, result)};
  int found = 0;
  BLAS(cublasLtMatmulPreferenceCreate(&p->preference));
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments[0]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments[1]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments[2]);
  SET(MatmulPreference, p->preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments[2]);
  BLAS(cublasLtMatmulAlgoGetHeuristic(gpu->blas, p->operation, p->y, p->x, p->result, p->result,
                                      p->preference, 1, &p->choice, &found));
  return found ? NULL : "cuBLASLt has no algorithm for this product";
}

static const char *make_plan(trm_gpu *gpu, const trm_gpu_product *product, const void *bias,
                             void **out_plan) {
  const trm_gpu_matrix result = {0, product->n, product->batch > 1 ? product->m * product->n : 0};
  const int32_t batch = (int32_t)product->batch,
                turns[] = {product->y.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                           product->x.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N};
  const uint32_t epilogue = bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  bool is_tf32 = product->allows_tf32 && product->dtype == TRM_FLOAT32;
  plan *p;
  if (!gpu->blas) BLAS(cublasLtCreate(&gpu->blas));
  TRY(gpu_need_workspace(gpu));
  TRY(gpu_own(gpu, sizeof *p, release, (void **)&p));
  BLAS(cublasLtMatmulDescCreate(
      &p->operation, is_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
  SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_TRANSA, turns[0]);
  SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_TRANSB, turns[1]);
  SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  if (bias) SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  TRY(describe(&p->x, product->dtype, batch, product->m, product->k, &product->x));
  TRY(describe(&p->y, product->dtype, batch, product->k, product->n, &product->y));
  TRY(describe(&p->result, TRM_FLOAT32, batch, product->m, product->n, &result));
  TRY(choose(gpu, p, product, &result));
  *out_plan = p;
  return NULL;
}

const char *gpu_multiply(trm_gpu *gpu, const trm_gpu_product *product, void **known,
                         void *const *buffers) {
  static const float one = 1, zero = 0;
  const char *x = (const char *)buffers[0] + product->x.offset * size_of(product->dtype);
  const char *y = (const char *)buffers[1] + product->y.offset * size_of(product->dtype);
  void *bias = product->has_bias ? buffers[2] : NULL, *result = buffers[2 + product->has_bias];
  if (!*known) TRY(make_plan(gpu, product, bias, known));
  const plan *p = *known;
  if (bias) SET(MatmulDesc, p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  BLAS(cublasLtMatmul(gpu->blas, p->operation, &one, y, p->y, x, p->x, &zero, result, p->result,
                      result, p->result, &p->choice.algo, gpu->workspace, GPU_WORKSPACE_BYTES,
                      gpu->stream));
  return NULL;
}
