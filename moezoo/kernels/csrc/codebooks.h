/* The formats in which an index stands for 8 or 4 weights. moezoo/formats/codebooks.py gives their bits.

   The host's table has 16 levels, as bytes around MIDDLE_CODE, and then 16 bits for each index. Their nibbles are
   for weights 0, 2, 1 and 3 of a quad, and hold a magnitude of 3 bits, or one of 2 bits for each of two quads.
   With a fourth bit, its sign, a magnitude picks its level. */
#pragma once
#include "formats.h"

INLINE vu bit_field(vu bits, int first, int count) { return bits >> first & ((1u << count) - 1); }

/* What the subscales are multiples of. */
INLINE float codebook_unit(mz_format format) { return format == MZ_IQ3_S ? 1 : format == MZ_IQ3_XXS ? 0.25f : 0.125f; }

/* Replaces both halves of each lane with the entries that they number. */
#if LANES == 16
INLINE void look_up_entries(const uint16_t *entries, const int index_bits, vu *pairs, const int count) {
    UNROLLED (int i = 0; i < count; i++) {
        const __m512i indices = (__m512i)pairs[i];
        const __mmask32 odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
        const __mmask32 upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
        UNROLLED (int page = 0; page < 1 << (index_bits - 8); page++) { /* of 256; one permutation picks among 64 */
            __m512i parts[4];
            UNROLLED (int part = 0; part < 4; part++) {
                const uint16_t *own = entries + 256 * page + 64 * part;
                parts[part] = _mm512_permutex2var_epi16((__m512i)vi_load(own), indices, (__m512i)vi_load(own + 32));
            }
            const __m512i found = _mm512_mask_blend_epi16(upper, _mm512_mask_blend_epi16(odd, parts[0], parts[1]),
                                                          _mm512_mask_blend_epi16(odd, parts[2], parts[3]));
            const __mmask32 is_here = _mm512_cmpge_epu16_mask(indices, _mm512_set1_epi16(256 * page));
            pairs[i] = (vu)(page ? _mm512_mask_blend_epi16(is_here, (__m512i)pairs[i], found) : found);
        }
    }
}
#else
/* Each entry is loaded straight into its place in a register. Gather instructions are slow under Intel's microcode. */
typedef uint16_t eight_entries __attribute__((vector_size(16)));

INLINE eight_entries look_up_eight(const uint16_t *entries, const uint16_t *indices) {
    eight_entries found = {entries[indices[0]]};
    UNROLLED (int place = 1; place < 8; place++) found[place] = entries[indices[place]];
    return found;
}

INLINE void look_up_entries(const uint16_t *entries, const int index_bits, vu *pairs, const int count) {
    uint16_t indices[4][2 * LANES];
    (void)index_bits;
    UNROLLED (int i = 0; i < count; i++) vf_store(indices[i], (vf)pairs[i]);
    __asm__("" : "+m"(indices));
    UNROLLED (int i = 0; i < count; i++) {
        const eight_entries first = look_up_eight(entries, indices[i]);
#if LANES == 8
        pairs[i] = (vu)_mm256_set_m128i((__m128i)look_up_eight(entries, indices[i] + 8), (__m128i)first);
#else
        pairs[i] = (vu)first;
#endif
    }
}
#endif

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
    vu pairs[4]; /* indices 0 and 2, 1 and 3, 4 and 6, 5 and 7 */
    UNROLLED (int i = 0; i < indices / 2; i++) {
        const int high = highs + (i / 2 * 4 + i % 2) * high_bits;
        pairs[i] = ((vu)vi_load(at.codes + i / 2 * LINE_BYTES) >> i % 2 * 8 & 0x00ff00ff) |
                   bit_field(fields, high, high_bits) << 8 | bit_field(fields, high + 2 * high_bits, high_bits) << 24;
    }
    look_up_entries((const uint16_t *)(w->codebook + 4), layout.index_bits, pairs, indices / 2);
    UNROLLED (int quad = 0; quad < QUADS; quad++) {
        const int index = quad * indices / QUADS, sign = quad / 2 + quad % 2 * 4;
        const vu pair = pairs[index / 4 * 2 + index % 2];
        const vu nibbles =
            index & 2 ? pair >> 16 | (pair >> 4 & 0xffff0000) : (pair & 0xffff) | (pair << 12 & 0xffff0000);
        const vu magnitudes = indices == QUADS ? nibbles & 0x07070707 : nibbles >> quad % 2 * 2 & 0x03030303;
        const vu negative = (sign > 3 ? signs >> (sign - 3) : signs << (3 - sign)) & 0x08080808;
        out->quads[quad] = vi_lookup((const uint8_t *)w->codebook, (vi)(magnitudes | negative));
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
