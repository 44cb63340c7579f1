// Presents xsimd's widest batch of doubles to Cython as an ordinary number type.
#pragma once
#include <cstdint>
#include <utility>
#include <xsimd/xsimd.hpp>

// Clipping must keep a NaN in its first argument, which older versions of min and max dropped.
static_assert(XSIMD_VERSION_MAJOR >= 14, "panelglm needs the xsimd of pythran 0.19 or later");

using vec = xsimd::batch<double>;
using lanemask = xsimd::batch_bool<double>;
using lanebits = xsimd::batch<std::uint64_t>;
constexpr int LANES = vec::size;

static inline vec splat(double x) { return vec(x); }
static inline vec load(const double* p) { return vec::load_unaligned(p); }
static inline void store(double* p, vec v) { v.store_unaligned(p); }
static inline lanemask less(vec a, vec b) { return a < b; }
static inline lanemask equal(vec a, vec b) { return a == b; }
static inline lanemask both(lanemask a, lanemask b) { return a & b; }
static inline lanemask either(lanemask a, lanemask b) { return a | b; }
static inline lanemask negate(lanemask a) { return !a; }
static inline vec where(lanemask m, vec a, vec b) { return xsimd::select(m, a, b); }
static inline vec vmin(vec a, vec b) { return xsimd::min(a, b); }
static inline vec vmax(vec a, vec b) { return xsimd::max(a, b); }
static inline lanebits to_bits(vec v) { return xsimd::bitwise_cast<std::uint64_t>(v); }
static inline vec from_bits(lanebits b) { return xsimd::bitwise_cast<double>(b); }
static inline lanebits splat_bits(std::uint64_t b) { return lanebits(b); }

static inline void prefetch(const double* p) {
#if defined(__GNUC__)
    __builtin_prefetch(p, 0, 2);
#endif
}

// Single loads, because the gather instruction is slower on most processors that have it.
template <std::size_t... lane>
static inline vec gather(const double* p, const Py_ssize_t* index, std::index_sequence<lane...>) {
    return vec(p[index[lane]]...);
}
static inline vec gather(const double* p, const Py_ssize_t* index) {
    return gather(p, index, std::make_index_sequence<LANES>());
}

// A call would pass these wide values through memory, and GCC's own limits leave some in place.
#if defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif
