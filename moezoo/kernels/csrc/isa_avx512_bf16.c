#define ISA_NAME "avx512_bf16"
#define ISA_SYMBOL mz_avx512_bf16
#include "vector_avx512.h"
#include "ops.h"
