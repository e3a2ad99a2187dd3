#define ISA_NAME "avx512"
#define ISA_SYMBOL mz_avx512
#include "vector_avx512.h"
#include "ops.h"
