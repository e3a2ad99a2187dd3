#define ISA_NAME "neon_dotprod"
#define ISA_SYMBOL mz_neon_dotprod
#include "vector_neon.h"
#include "ops.h"
