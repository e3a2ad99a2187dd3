#define ISA_NAME "neon"
#define ISA_SYMBOL mz_neon
#include "vector_neon.h"
#include "ops.h"
