/* Every op, written once over the vector header that an isa_*.c file has chosen.
   setup.py compiles each of those files with its own flags. */
#include "attention.h"
#include "attention_gradient.h"
#include "compress.h"
#include "experts.h"
#include "indexer.h"
#include "inputs.h"
#include "linear.h"
#include "packing.h"
#include "peaks.h"
#include "recurrent.h"
#include "rounding.h"
#include "route.h"
#include "routed.h"
#include "rowwise.h"
#include "sample.h"
#include "store.h"
#include "streams.h"

const mz_isa ISA_SYMBOL = {
    .name = ISA_NAME,
    .linear = linear,
    .experts = experts,
    .routed = routed,
    .lookup = lookup,
    .angles = angles,
    .norm = norm,
    .combine = combine,
    .rope = rope,
    .sinkhorn = sinkhorn,
    .mix = mix,
    .route = route,
    .store = store,
    .attention = attention,
    .attention_gradient = attention_gradient,
    .select = select_keys,
    .pool = pool,
    .compress = compress,
    .convolution = convolution,
    .mamba = mamba,
    .delta = delta,
    .sample = sample,
    .quantize = quantize,
    .round = round_with_feedback,
    .pack = pack,
    .repack = repack,
    .limit = limit,
};
