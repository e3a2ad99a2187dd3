#define ISA_NAME "amx"
#define ISA_SYMBOL mz_amx
#include "vector_avx512.h"
#include "ops.h"
