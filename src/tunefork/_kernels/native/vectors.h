// Vectors of floats, and what the kernels do with them. They have 16 lanes with AVX-512, and 8 with AVX2.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

using Bf16 = uint16_t;
// Two bf16 values side by side, which is what the dot-product instruction multiplies.
using Pair = uint32_t;

constexpr float LOG2_E = 1.4426950408889634f;

#ifdef __AVX512F__

using Floats = __m512;
constexpr int LANES = 16;

inline Floats all(float value) { return _mm512_set1_ps(value); }

// Where either is a NaN, these give the second.
inline Floats larger_of(Floats first, Floats second) { return _mm512_max_ps(first, second); }
inline Floats smaller_of(Floats first, Floats second) { return _mm512_min_ps(first, second); }

inline Floats nearest_whole(Floats x) { return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT); }

// What would be subnormal is 0, since Intel's CPUs multiply such numbers very slowly.
inline Floats times_power_of_2(Floats x, Floats whole) {
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(whole, all(-126), _CMP_NLE_UQ), x, whole);
}

inline Floats widen(__m256i halves) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

inline Floats load(const Bf16* from) { return widen(_mm256_loadu_si256((const __m256i*)from)); }

#ifdef __AVX512BF16__
inline void store(Bf16* to, Floats values) { _mm256_storeu_si256((__m256i*)to, (__m256i)_mm512_cvtneps_pbh(values)); }
#endif

#else

using Floats = __m256;
constexpr int LANES = 8;

inline Floats all(float value) { return _mm256_set1_ps(value); }

inline Floats larger_of(Floats first, Floats second) { return _mm256_max_ps(first, second); }
inline Floats smaller_of(Floats first, Floats second) { return _mm256_min_ps(first, second); }

inline Floats nearest_whole(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT); }

// An exponent field of all zeros is 0, and one of all ones is infinity.
inline Floats times_power_of_2(Floats x, Floats whole) {
    const Floats exponent = smaller_of(all(255), larger_of(all(0), whole + 127));
    return x * (Floats)_mm256_slli_epi32(_mm256_cvtps_epi32(exponent), 23);
}

#endif

// 2 to the power of x, within 2e-7. The order of the comparison's operands lets a NaN through.
inline Floats exp2(Floats x) {
    x = larger_of(all(-150), x);
    Floats whole = nearest_whole(x), rest = x - whole;
    Floats sum = all(1.5403530e-4f);
    for (float term : {1.3398874e-3f, 9.6184376e-3f, 5.5503324e-2f, 2.4022648e-1f, 6.9314718e-1f, 1.0f})
        sum = sum * rest + term;
    return times_power_of_2(sum, whole);
}
