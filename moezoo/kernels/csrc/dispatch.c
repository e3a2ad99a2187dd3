/* Which instruction sets may run: each needs a set of features, and none is assumed to include another. */
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Slowest first. setup.py reads these rows: it compiles isa_<name>.c with -m<feature> for each of a row's features. */
#define VECTOR_ISAS(X86_ISA)                                                                                           \
    X86_ISA(avx2, AVX | AVX2 | FMA | F16C)                                                                             \
    X86_ISA(avx_vnni, AVX | AVX2 | FMA | F16C | AVXVNNI)                                                               \
    X86_ISA(avx512, AVX | AVX2 | FMA | F16C | AVX512F | AVX512BW | AVX512VL)                                           \
    X86_ISA(avx512_vnni, AVX | AVX2 | FMA | F16C | AVX512F | AVX512BW | AVX512VL | AVX512VNNI)                         \
    X86_ISA(avx512_bf16, AVX | AVX2 | FMA | F16C | AVX512F | AVX512BW | AVX512VL | AVX512VNNI | AVX512BF16)            \
    X86_ISA(amx, AVX | AVX2 | FMA | F16C | AVX512F | AVX512BW | AVX512VL | AVX512VNNI | AVX512BF16 | AMX_TILE |        \
                     AMX_BF16 | AMX_INT8)

enum {
    AVX = 1 << 0,
    AVX2 = 1 << 1,
    FMA = 1 << 2,
    F16C = 1 << 3,
    AVX512F = 1 << 4,
    AVX512BW = 1 << 5,
    AVX512VL = 1 << 6,
    AVX512VNNI = 1 << 7,
    AVX512BF16 = 1 << 8,
    AVXVNNI = 1 << 9,
    AMX_TILE = 1 << 10,
    AMX_BF16 = 1 << 11,
    AMX_INT8 = 1 << 12,
};

typedef struct {
    unsigned eax, ebx, ecx, edx;
} registers;

/* All zero where the CPU lacks the leaf. */
static inline registers cpuid(unsigned leaf, unsigned subleaf) {
    registers r = {0};
    __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
}

extern int mz_is_zen5; /* or later; see formats.h */

__attribute__((constructor)) static void note_core(void) {
    const unsigned signature = cpuid(1, 0).eax, family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    mz_is_zen5 = cpuid(0, 0).ebx == signature_AMD_ebx && family >= 0x1a;
}

/* A feature counts if the CPU has it (CPUID) and the OS saves its registers (XCR0). */
static unsigned machine_features(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6, TILE_STATE = 0x60000 };
    const registers leaf1 = cpuid(1, 0);
    const registers leaf7 = cpuid(7, 0);
    const registers leaf7_1 = leaf7.eax >= 1 ? cpuid(7, 1) : (registers){0};
    unsigned xcr0 = 0, features = 0;
    if (leaf1.ecx & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
    if ((xcr0 & YMM_STATE) == YMM_STATE) {
        if (leaf1.ecx & bit_AVX) features |= AVX;
        if (leaf7.ebx & bit_AVX2) features |= AVX2;
        if (leaf1.ecx & bit_FMA) features |= FMA;
        if (leaf1.ecx & bit_F16C) features |= F16C;
        if (leaf7_1.eax & 1 << 4) features |= AVXVNNI;
    }
    if ((xcr0 & ZMM_STATE) == ZMM_STATE) {
        if (leaf7.ebx & bit_AVX512F) features |= AVX512F;
        if (leaf7.ebx & bit_AVX512BW) features |= AVX512BW;
        if (leaf7.ebx & bit_AVX512VL) features |= AVX512VL;
        if (leaf7.ecx & bit_AVX512VNNI) features |= AVX512VNNI;
        if (leaf7_1.eax & bit_AVX512BF16) features |= AVX512BF16;
    }
    if ((xcr0 & TILE_STATE) == TILE_STATE) {
        if (leaf7.edx & 1 << 24) features |= AMX_TILE;
        if (leaf7.edx & 1 << 22) features |= AMX_BF16;
        if (leaf7.edx & 1 << 25) features |= AMX_INT8;
    }
    return features;
}
#elif defined(__aarch64__)
/* For a row with features, setup.py passes -march=armv8.2-a+<feature>. */
#define VECTOR_ISAS(ARM_ISA)                                                                                           \
    ARM_ISA(neon, 0)                                                                                                   \
    ARM_ISA(neon_dotprod, DOTPROD)                                                                                     \
    ARM_ISA(neon_i8mm, DOTPROD | I8MM)

enum { DOTPROD = 1 << 0, I8MM = 1 << 1 };

#ifdef __linux__
#include <sys/auxv.h>

static unsigned machine_features(void) {
    return (getauxval(AT_HWCAP) & 1 << 20 ? DOTPROD : 0) | (getauxval(AT_HWCAP2) & 1 << 13 ? I8MM : 0);
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

static int has(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

static unsigned machine_features(void) {
    return (has("hw.optional.arm.FEAT_DotProd") ? DOTPROD : 0) | (has("hw.optional.arm.FEAT_I8MM") ? I8MM : 0);
}
#else
static unsigned machine_features(void) { return 0; }
#endif
#else
#define VECTOR_ISAS(ISA)

static unsigned machine_features(void) { return 0; }
#endif

#define DECLARATION(name, needs) extern const mz_isa mz_##name;
#define ROW(name, needs) {&mz_##name, needs},

extern const mz_isa mz_portable;
VECTOR_ISAS(DECLARATION)

static const struct {
    const mz_isa *isa;
    unsigned needs;
} ISAS[] = {{&mz_portable, 0}, VECTOR_ISAS(ROW)};

const mz_isa *mz_usable_isa(int index) {
    const unsigned features = machine_features();
    for (size_t row = 0; row < sizeof ISAS / sizeof *ISAS; row++)
        if (!(ISAS[row].needs & ~features) && index-- == 0) return ISAS[row].isa;
    return NULL;
}
