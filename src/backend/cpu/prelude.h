/* The start of every generated file, after base/bits.h. base/elementary.h follows it. */
#ifndef TRM_BACKEND_CPU_PRELUDE_H
#define TRM_BACKEND_CPU_PRELUDE_H

/* Partial redundancy elimination turns a selection of a constant into branches, and the loop then
 * stays scalar. Threaded jumps join two selections, as in a clamp, into nearly twice the
 * instructions. Before gcc 12 the pragma would also reset other options. */
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC optimize("no-tree-pre", "no-thread-jumps")
#endif

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;

/* A constant that lies in a model's file may have any alignment. */
#define TRM_LOOSE(type) typedef type loose_##type __attribute__((aligned(1)))
TRM_LOOSE(i8);
TRM_LOOSE(i16);
TRM_LOOSE(i32);
TRM_LOOSE(i64);
TRM_LOOSE(u8);
TRM_LOOSE(u16);
TRM_LOOSE(u32);
TRM_LOOSE(u64);
TRM_LOOSE(f32);
TRM_LOOSE(f64);

#define TRM_PUN(from, to, x) \
  ((union {                  \
    from in;                 \
    to out;                  \
  }){x})                     \
      .out

#define TRM_KERNEL(name)                                                                    \
  void name(void *const *arguments, i64 first, i64 count, const f32 *tile, i64 tile_stride, \
            i64 column, i64 columns)

/* How far a loop over a few elements runs, under a condition. Only AVX-512 has cheap masks. */
#ifdef __AVX512F__
#define TRM_MASKED_LENGTH(count) 16
#else
#define TRM_MASKED_LENGTH(count) (count)
#endif

/* These compilers vectorise the processor's own conversions. For x86-64, gcc does not. */
#if defined(__aarch64__) || (defined(__clang__) && defined(__F16C__))
#define trm_from_float16(h) ((f32)TRM_PUN(u16, __fp16, h))
#define trm_to_float16(x) TRM_PUN(__fp16, u16, x)
#define trm_round_float16(x) trm_from_float16(trm_to_float16(x))
#endif

#endif
