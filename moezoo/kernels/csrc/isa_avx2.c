#define ISA_NAME "avx2"
#define ISA_SYMBOL mz_avx2
#include "vector_avx2.h"
#include "ops.h"
