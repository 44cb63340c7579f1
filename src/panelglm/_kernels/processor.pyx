cdef extern from *:
    """
    #ifdef WIDE_BUILDS
    #include <xsimd/xsimd.hpp>
    #define HAS(feature) xsimd::available_architectures().feature
    #else
    #define HAS(feature) 0
    #endif
    #define HAS_AVX2 HAS(fma3_avx2)
    // Every processor with BW and DQ has VL, which xsimd does not report.
    #define HAS_AVX512 (HAS_AVX2 && HAS(avx512f) && HAS(avx512cd) && HAS(avx512dq) && HAS(avx512bw))
    """
    bint HAS_AVX2, HAS_AVX512


def builds():
    """The kernel builds that this processor and its operating system can run, best last."""
    return ("baseline", *["avx2"] * bool(HAS_AVX2), *["avx512"] * bool(HAS_AVX512))
