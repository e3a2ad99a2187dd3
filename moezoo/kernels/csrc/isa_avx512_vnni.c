#define ISA_NAME "avx512_vnni"
#define ISA_SYMBOL mz_avx512_vnni
#include "vector_avx512.h"
#include "ops.h"
