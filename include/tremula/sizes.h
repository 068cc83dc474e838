/* Sizes that change from call to call.
 *
 * A call describes itself by a list of numbers, such as the dimensions of its inputs. A module is
 * built for one call, with symbols for some of those numbers. Each question that building and
 * compiling ask of a symbol is answered for that call, and the answer becomes a guard. The session
 * then serves every call that passes its guards. For ONNX models, tremula/runner.h does all this.
 */
#ifndef TREMULA_SIZES_H
#define TREMULA_SIZES_H

#include <tremula/session.h>

/* A number, or an expression of one module. An input's type, the attributes that are shapes or
 * strides, and trm_graph_add_sizes take expressions, and described types have them. */
typedef int64_t trm_size;

/* Ops treat sizes 0 and 1 in ways of their own, so a symbol never stands for them. */
enum { TRM_LEAST_SYMBOL = 2 };

/* The number at `slot` of a call's list, which is now `value`. If it `varies`, it is a symbol with
 * that name. If not, it is the value, and other calls must have that too. */
TRM_API trm_status trm_module_give_size(trm_module *module, int slot, int64_t value, bool varies,
                                        const char *name, trm_size *out_size);

typedef enum trm_size_fn {
  TRM_SIZE_ADD = 0,
  TRM_SIZE_MUL = 1,
  TRM_SIZE_DIV = 2,  /* Rounds down. */
  TRM_SIZE_HINT = 3, /* The value of `a` in the call at hand. */
  /* The answers to these three, and to `a` itself for FIX, are guards. */
  TRM_SIZE_EQ = 4,
  TRM_SIZE_LE = 5,
  TRM_SIZE_FIX = 6,
} trm_size_fn;

TRM_API trm_status trm_size_apply(trm_module *module, trm_size_fn fn, trm_size a, trm_size b,
                                  trm_size *out_result);
TRM_API bool trm_size_is_expression(trm_module *module, trm_size size);

enum { TRM_MOST_SIZES = 64 };

/* A tensor of any element type that holds these sizes, of which there are at most that many. */
TRM_API trm_status trm_graph_add_sizes(trm_module *module, trm_graph_id graph, const trm_type *type,
                                       const trm_size *sizes, trm_tensor_id *out_tensor);

/* The sessions that one function needs for its calls. They share their working memory, so they run
 * one at a time. At most TRM_MOST_VARIANTS are kept: the one that was found longest ago makes room.
 * One thread at a time may use it. */
typedef struct trm_variants trm_variants;

enum { TRM_MOST_VARIANTS = 16 };

typedef struct trm_call {
  /* What must be equal for two calls to share a session, such as their element types and ranks. */
  const void *kind;
  size_t kind_bytes;
  const int64_t *given;
  int given_count;
} trm_call;

TRM_API trm_status trm_variants_create(trm_variants **out_variants);
/* Accepts NULL. */
TRM_API void trm_variants_free(trm_variants *variants);

/* Resizes the oldest variant that serves the call and has a number above `after`, and gives its
 * number; or 0. */
TRM_API trm_status trm_variants_find(trm_variants *variants, const trm_call *call, int64_t after,
                                     int64_t *out_number);
/* Compiles a module that was built for the call. Variants are numbered from 1. `out_dropped` gets
 * the number of the one that made room, or 0. The caller frees its share of the session. */
TRM_API trm_status trm_variants_compile(trm_variants *variants, const trm_call *call,
                                        trm_module *module, const trm_session_options *options,
                                        trm_session **out_session, int64_t *out_number,
                                        int64_t *out_dropped);

#endif
