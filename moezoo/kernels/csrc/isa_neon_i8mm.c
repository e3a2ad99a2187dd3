#define ISA_NAME "neon_i8mm"
#define ISA_SYMBOL mz_neon_i8mm
#include "vector_neon.h"
#include "ops.h"
