/* Statuses, element types and tensor types. */
#ifndef TREMULA_BASE_H
#define TREMULA_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(TRM_API) /* An exported library hides the runtime. */
#elif defined(__cplusplus)
#define TRM_API extern "C" __attribute__((visibility("default")))
#else
#define TRM_API __attribute__((visibility("default")))
#endif

/* The release, as "major.minor.patch". */
TRM_API const char *trm_version(void);

typedef enum trm_code {
  TRM_OK = 0,
  TRM_INVALID = 1,     /* An argument, graph or file is wrong. */
  TRM_UNSUPPORTED = 2, /* It is valid, but Tremula does not implement it. */
  TRM_SYSTEM = 3,      /* The operating system or the C compiler failed. */
  TRM_OUT_OF_MEMORY = 4,
  TRM_ABORTED = 5,        /* The program ran an Abort op. */
  TRM_FLOATING_POINT = 6, /* A floating-point check fired. */
  TRM_CANCELLED = 7,      /* A callback asked to stop. */
  TRM_INTERNAL = 8,       /* A bug in Tremula. */
} trm_code;

/* NULL means success. The caller owns any other status and frees it. */
typedef struct trm_error *trm_status;

TRM_API trm_code trm_status_code(trm_status status);
/* Valid until the status is freed. */
TRM_API const char *trm_status_message(trm_status status);
TRM_API void trm_status_free(trm_status status);

/* Receives text that is valid only during the call. */
typedef void trm_text_fn(void *context, const char *text);

/* The values are those of ONNX's TensorProto.DataType. */
typedef enum trm_dtype {
  TRM_FLOAT32 = 1,
  TRM_UINT8 = 2,
  TRM_INT8 = 3,
  TRM_UINT16 = 4,
  TRM_INT16 = 5,
  TRM_INT32 = 6,
  TRM_INT64 = 7,
  TRM_BOOL = 9,
  TRM_FLOAT16 = 10,
  TRM_FLOAT64 = 11,
  TRM_UINT32 = 12,
  TRM_UINT64 = 13,
  TRM_BFLOAT16 = 16,
  TRM_FLOAT8_E4M3FN = 17,
  TRM_FLOAT8_E4M3FNUZ = 18, /* Graphcore's float8_143. */
  TRM_FLOAT8_E5M2 = 19,
  TRM_FLOAT8_E5M2FNUZ = 20, /* Graphcore's float8_152. */
                            /* In a tensor each takes the low half of a byte, as in ml_dtypes. */
  TRM_UINT4 = 21,
  TRM_INT4 = 22,
} trm_dtype;

/* NumPy's name for the type, or NULL if the value is no trm_dtype. */
TRM_API const char *trm_dtype_name(trm_dtype dtype);
/* Bytes per element, or 0 if the value is no trm_dtype. */
TRM_API size_t trm_dtype_size(trm_dtype dtype);

enum { TRM_MAX_RANK = 12 };

/* Tensor data crosses the API densely packed, in row-major order. */
typedef struct trm_type {
  trm_dtype dtype;
  int rank;
  int64_t dims[TRM_MAX_RANK];
} trm_type;

TRM_API int64_t trm_type_elements(const trm_type *type);
TRM_API size_t trm_type_bytes(const trm_type *type);

#endif
