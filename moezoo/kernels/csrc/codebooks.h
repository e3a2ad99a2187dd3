/* The formats in which an index stands for 8 or 4 weights. moezoo/formats/codebooks.py gives their bits.

   The host's table has 16 levels, as bytes around MIDDLE_CODE, and then a word of 3-bit magnitudes for each index.
   With a fourth bit, its sign, a magnitude picks its level. */
#pragma once
#include "formats.h"

INLINE vu bit_field(vu bits, int first, int count) { return bits >> first & ((1u << count) - 1); }

/* What the subscales are multiples of. */
INLINE float codebook_unit(mz_format format) { return format == MZ_IQ3_S ? 1 : format == MZ_IQ3_XXS ? 0.25f : 0.125f; }

INLINE void look_up_group(mz_format format, const mz_matrix *w, group_place at, decoded_group *out) {
    const mz_layout layout = MZ_LAYOUTS[format];
    const int indices = layout.lines == 3 ? 8 : 4, high_bits = layout.index_bits - 8;
    const int scale_bits = layout.lines == 1 ? 3 : 4, highs = span_count(format) * scale_bits;
    vu fields = {0}, signs;
    UNROLLED (int i = 0; i < layout.subscale_bytes; i++)
        fields |= (vu)vi_load_u8(w->subscales + at.subscale + i * MZ_PANEL) << 8 * i;
    if (layout.lines == 1) { /* a "sign" chooses an offset: for the whole group, or for each index */
        const vu offsets = fields >> (highs + indices * high_bits);
        signs = format == MZ_IQ1_S ? -(offsets & 1) : (offsets & 15) * 0x11111111;
    } else {
        signs = (vu)vi_load(at.codes + (layout.lines - 1) * LINE_BYTES);
    }
    if (layout.lines > 1 && layout.subscale_bytes < 2) { /* each eighth sign is a parity, so its place holds a field */
        fields = fields << 4 | signs >> 28;
        signs &= 0x0fffffff;
        vu parity = signs ^ signs >> 16;
        parity ^= parity >> 8;
        signs |= (parity ^ parity >> 4) << 28;
    }
    uint32_t entries[8][LANES];
    UNROLLED (int i = 0; i < indices; i++) {
        const vu low = bit_field((vu)vi_load(at.codes + i / 4 * LINE_BYTES), i % 4 * 8, 8);
        vf_store(entries[i], (vf)(low | bit_field(fields, highs + i * high_bits, high_bits) << 8));
    }
    /* Plain loads. Gather instructions gain a tenth on Zen 3, but Intel's microcode makes them slow. */
    __asm__("" : "+m"(entries));
    for (int i = 0; i < indices; i++)
        UNROLLED (int lane = 0; lane < LANES; lane++) {
            uint32_t entry = w->codebook[4 + entries[i][lane]];
            __asm__("" : "+r"(entry));
            entries[i][lane] = entry;
        }
    UNROLLED (int line = 0; line < 4; line++) {
        vu nibbles = signs << (3 - line) & 0x88888888;
        UNROLLED (int half = 0; half < indices / 4; half++)
            nibbles |= (vu)vi_load(entries[line * indices / 4 + half]) << 4 * half;
        UNROLLED (int half = 0; half < 2; half++)
            out->quads[2 * line + half] =
                vi_lookup((const uint8_t *)w->codebook, (vi)(nibbles >> 4 * half & 0x0f0f0f0f));
    }
    const vf scale = load_scales(format, w, w->scales, at.scale) * codebook_unit(format);
    UNROLLED (int span = 0; span < span_count(format); span++) {
        const vf odd = vi_to_float((vi)bit_field(fields, span * scale_bits, scale_bits) * 2 + 1);
        out->spans[span] = (factors){scale * odd, vf_set(MIDDLE_CODE)};
    }
}

/* Any stored packed format. */
INLINE void decode_group(mz_format format, const mz_matrix *w, group_place at, decoded_group *out) {
    if (MZ_LAYOUTS[format].levels == MZ_CODEBOOK) {
        look_up_group(format, w, at, out);
        return;
    }
    UNROLLED (int quad = 0; quad < QUADS; quad++) out->quads[quad] = load_codes(format, at.codes, quad);
    UNROLLED (int span = 0; span < span_count(format); span++) out->spans[span] = load_factors(format, w, at, span);
}
