/* Every op, written once over the vector header that an isa_*.c file has chosen.
   setup.py compiles each of those files with its own flags. */
#include "attention.h"
#include "chances.h"
#include "experts.h"
#include "linear.h"
#include "peaks.h"
#include "recurrent.h"
#include "route.h"
#include "rowwise.h"

const mz_isa ISA_SYMBOL = {ISA_NAME,  linear,      experts, rms_norm, combine, rope, route,
                           attention, convolution, mamba,   delta,    chances, limit};
