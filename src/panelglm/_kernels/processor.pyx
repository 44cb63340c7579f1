cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GNUC__)
    #define HAS(feature) __builtin_cpu_supports(feature)
    #else
    #define HAS(feature) 0
    #endif
    #define HAS_AVX2 (HAS("avx2") && HAS("fma"))
    #define HAS_AVX512 (HAS_AVX2 && HAS("avx512f") && HAS("avx512cd") && HAS("avx512dq") \
        && HAS("avx512bw") && HAS("avx512vl"))
    """
    bint HAS_AVX2, HAS_AVX512


def builds():
    """The kernel builds that this processor and its operating system can run, best last."""
    return ("baseline", *["avx2"] * bool(HAS_AVX2), *["avx512"] * bool(HAS_AVX512))
