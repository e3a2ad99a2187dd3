/* Which instruction sets may run: the CPU must have them (CPUID) and the OS must save their registers (XCR0). */
#include "kernels.h"

extern const mz_isa mz_portable;

#ifdef __x86_64__
#include <cpuid.h>

extern const mz_isa mz_avx2, mz_avx512, mz_avx512_vnni, mz_avx512_bf16;
static const mz_isa *const ISAS[] = {&mz_portable, &mz_avx2, &mz_avx512, &mz_avx512_vnni, &mz_avx512_bf16};

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int count_usable(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    unsigned eax, ebx, ecx, edx, xcr0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 1;
    __asm__ volatile("xgetbv" : "=a"(xcr0), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return 1;
    if (!has_all(xcr0, YMM_STATE) || !has_all(ebx, bit_AVX2)) return 1;
    if (!has_all(xcr0, ZMM_STATE) || !has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL)) return 2;
    if (!has_all(ecx, bit_AVX512VNNI)) return 3;
    const unsigned last_subleaf = eax;
    return last_subleaf >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && has_all(eax, bit_AVX512BF16) ? 5 : 4;
}
#else
static const mz_isa *const ISAS[] = {&mz_portable};

static int count_usable(void) { return 1; }
#endif

const mz_isa *mz_usable_isa(int index) { return index >= 0 && index < count_usable() ? ISAS[index] : NULL; }
