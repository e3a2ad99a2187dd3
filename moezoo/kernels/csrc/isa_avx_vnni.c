#define ISA_NAME "avx_vnni"
#define ISA_SYMBOL mz_avx_vnni
#include "vector_avx2.h"
#include "ops.h"
