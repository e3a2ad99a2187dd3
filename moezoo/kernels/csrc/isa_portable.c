#define ISA_NAME "portable"
#define ISA_SYMBOL mz_portable
#include "vector_portable.h"
#include "ops.h"
