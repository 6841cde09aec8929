// What lets one source serve bf16 and fp32, and vectors of either width.
//
// Products read their operands by the 32-bit word, which holds two bf16 values or one fp32 value.
#pragma once
#include "vectors.h"

namespace {

using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));
using Word = float;
using Words = Floats;

// The vectors across a tile of sums. AVX-512 has 32 registers, and AVX2 has 16.
constexpr int TILE_VECTORS = LANES / 4;

inline int64_t units_in(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

inline Ints lane_numbers() {
    alignas(64) static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Ints*)NUMBERS;
}

// Those with a `count` touch only that many values, from 0 to LANES, and read the others as zero.
#ifdef __AVX512F__
inline Floats load(const float* from) { return _mm512_loadu_ps(from); }
inline void store(float* to, Floats values) { _mm512_storeu_ps(to, values); }
inline Floats load(const float* from, int count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }
inline void store(float* to, Floats values, int count) { _mm512_mask_storeu_ps(to, (1 << count) - 1, values); }
inline float sum_of(Floats values) { return _mm512_reduce_add_ps(values); }
#else
inline Floats load(const float* from) { return _mm256_loadu_ps(from); }
inline void store(float* to, Floats values) { _mm256_storeu_ps(to, values); }

inline Floats load(const float* from, int count) {
    return count == LANES ? load(from) : _mm256_maskload_ps(from, (__m256i)(lane_numbers() < count));
}

inline void store(float* to, Floats values, int count) {
    count == LANES ? store(to, values) : _mm256_maskstore_ps(to, (__m256i)(lane_numbers() < count), values);
}

inline float sum_of(Floats v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }
#endif

#ifdef __AVX512BF16__
using ::load, ::store;

inline Floats load(const Bf16* from, int count) { return widen(_mm256_maskz_loadu_epi16((1 << count) - 1, from)); }

inline void store(Bf16* to, Floats values, int count) {
    _mm256_mask_storeu_epi16(to, (1 << count) - 1, (__m256i)_mm512_cvtneps_pbh(values));
}
#else
// Slow, and only for the odd bf16 tensor in an fp32 run.
[[gnu::noinline, gnu::cold]] inline Floats load(const Bf16* from, int count) {
    Ints bits = {};
    for (int lane = 0; lane < count; lane++) bits[lane] = uint32_t(from[lane]) << 16;
    return (Floats)bits;
}

[[gnu::noinline, gnu::cold]] inline void store(Bf16* to, Floats values, int count) {
    for (int lane = 0; lane < count; lane++) {
        const uint32_t bits = ((Ints)values)[lane];
        to[lane] = std::isnan(values[lane]) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
}
#endif

// The lanes of the lower or the upper halves of `a` and `b` in turn.
inline Words interleaved(Words a, Words b, bool is_upper) {
#ifdef __AVX512F__
    const Ints order = lane_numbers() / 2 + lane_numbers() % 2 * LANES + is_upper * LANES / 2;
    return _mm512_permutex2var_ps(a, (__m512i)order, b);
#else
    const Words low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
    return is_upper ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
#endif
}

// Perfect shuffles transpose LANES by LANES words.
inline void transpose(Words* rows) {
#pragma GCC unroll 4
    for (int width = 1; width < LANES; width *= 2) {
        Words next[LANES];
#pragma GCC unroll 16
        for (int n = 0; n < LANES; n++) next[n] = interleaved(rows[n / 2], rows[(n + LANES) / 2], n % 2);
#pragma GCC unroll 16
        for (int n = 0; n < LANES; n++) rows[n] = next[n];
    }
}

#if defined(IN_FP32) || !defined(__AVX512BF16__)

#define EXPORTED(name) extern "C" void name##_fp32
using Value = float;

// Lane by lane, `sums` plus the product of `word` and `words`.
inline Floats add_product(Floats sums, const Word* word, Words words) { return sums + all(*word) * words; }

// Lane by lane, the word of `value(0)` and, in bf16, `value(1)`.
template <typename Get>
inline Words words_of(Get value) {
    return value(0);
}

// The first `count` values, from 0 to a vector's worth.
inline Words load_words(const Value* from, int count) { return load(from, count); }

#else

#define EXPORTED(name) extern "C" void name##_bf16
using Value = Bf16;

inline Floats add_product(Floats sums, const Word* word, Words words) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(*(const Pair*)word), (__m512bh)words);
}

template <typename Get>
inline Words words_of(Get value) {
    const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                                           21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return (Words)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(value(1), value(0)));
}

inline Words load_words(const Value* from, int count) {
    return (Words)_mm512_maskz_loadu_epi16((uint64_t(1) << count) - 1, from);
}

#endif

constexpr int PER_WORD = sizeof(Word) / sizeof(Value), PER_VECTOR = PER_WORD * LANES;

}  // namespace
