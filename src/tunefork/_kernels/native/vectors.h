// Vectors of 16 floats, and what the kernels do with them.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

using Floats = __m512;
using Bf16 = uint16_t;
// Two bf16 values side by side, which is what the dot-product instruction multiplies.
using Pair = uint32_t;

constexpr int LANES = 16;
constexpr float LOG2_E = 1.4426950408889634f;

inline Floats all(float value) { return _mm512_set1_ps(value); }

inline Floats widen(__m256i halves) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

inline Floats load(const Bf16* from) { return widen(_mm256_loadu_si256((const __m256i*)from)); }

inline void store(Bf16* to, Floats values) { _mm256_storeu_si256((__m256i*)to, (__m256i)_mm512_cvtneps_pbh(values)); }

// 2 to the power of x, within 2e-7. The order of max's operands lets a NaN through.
inline Floats exp2(Floats x) {
    x = _mm512_max_ps(all(-150), x);
    Floats whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), rest = x - whole;
    Floats sum = all(1.5403530e-4f);
    for (float term : {1.3398874e-3f, 9.6184376e-3f, 5.5503324e-2f, 2.4022648e-1f, 6.9314718e-1f, 1.0f})
        sum = sum * rest + term;
    return _mm512_scalef_ps(sum, whole);
}
