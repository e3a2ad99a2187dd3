/* Vectors of LANES 32-bit lanes, with C's operators (a GCC and Clang extension).

   A vector_<isa>.h header sets LANES and the tile sizes, and adds what operators cannot say:
     vf_fma(a, b, c)             a * b + c
     vf_min, vf_max(bound, x)    NaN if x is
     vf_nearest(x)               the nearest whole number, for x of any size
     vf_load_f16(p)              LANES float16 values
     vf_load_fp8(p)              LANES E4M3 values over 256, which is their bits read as float16
     vi_fp8_as_f16(p)            the same for 2 * LANES values, left as float16
     vi_load_u8, vi_load_u16(p)  LANES unsigned integers, widened
     vi_load_i8(p)               LANES signed bytes, widened
     vf_store_f16(p, v)          LANES floats, rounded to float16
     vi_store_i8(p, v)           LANES integers, narrowed
     vi_max(a, b)
     vf_sum4(out, v)             out[i] = the sum of the lanes of v[i]
     vi_pairs(u, s)              unsigned bytes times signed bytes, neighbours added into 16 bits
     vi_widen(pairs)             neighbouring 16-bit values added into 32 bits
     vi_byte_dot(sum, u, s)      with HAS_BYTE_DOT, in place of those two: both steps, added to the sum
     vi_lookup(table, index)     each byte, below 16, looked up in a 16-byte table
     vi_transpose(rows)          LANES x LANES, in place */
#pragma once
#include "kernels.h"

#define NOINLINE static __attribute__((noinline))
#ifdef __SANITIZE_ADDRESS__ /* the same accesses; instrumenting every unrolled copy takes the compiler many minutes */
#define INLINE static inline
#define UNROLLED _Pragma("GCC unroll 1") for
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16") for
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef int16_t vi16 __attribute__((vector_size(4 * LANES)));
typedef vi unaligned_vi __attribute__((aligned(1), may_alias));

INLINE vi vi_load(const void *p) { return *(const unaligned_vi *)p; }
INLINE vf vf_load(const void *p) { return (vf)vi_load(p); }
INLINE void vf_store(void *p, vf v) { *(unaligned_vi *)p = (vi)v; }
INLINE vi vi_set(int32_t x) { return x + (vi){0}; }
INLINE vf vf_set(float x) { return x - (vf){0}; } /* x + 0 is a real addition, because of -0 */
INLINE vf vi_to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf vf_select(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
