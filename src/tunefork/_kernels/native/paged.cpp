// Decoding attention in bf16 and fp32. It reads the pages in place.
#include <vector>

#include "vectors.h"

// `paged.py` has the same fields. Queries are (rows, heads, size), and keys are (key heads, pages, PAGE, size).
struct PagedProblem {
    int64_t rows, heads, key_heads, size, value_size, pages, width, window, threads;
    double scale;
    // (rows, width) and (rows,).
    const int64_t *tables, *lengths;
    const void *query, *keys, *values;
    void* output;
};

namespace {

// The tokens of a page, the queries that meet them together, and the vectors that each query sums at a time.
constexpr int PAGE = 16, MAX_QUERIES = 4, VECTORS = LANES / 4;

#ifdef __AVX512F__

using Mask = uint32_t;
inline Mask first(int64_t count) { return (1ull << std::clamp<int64_t>(count, 0, 32)) - 1; }
inline Floats read(const float* from, Mask mask) { return _mm512_maskz_loadu_ps(mask, from); }
inline void write(float* to, Mask mask, Floats values) { _mm512_mask_storeu_ps(to, mask, values); }
inline Floats hide_others(Floats scores, Mask seen) { return _mm512_mask_blend_ps(seen, all(-INFINITY), scores); }

inline Floats sums_of_neighbours(Floats low, Floats high) {
    const __m512i even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    return _mm512_permutex2var_ps(low, even, high) + _mm512_permutex2var_ps(low, odd, high);
}

#else

using Mask = __m256i;
inline Mask first(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_set_epi32(7, 6, 5, 4, 3, 2, 1, 0));
}
inline Floats read(const float* from, Mask mask) { return _mm256_maskload_ps(from, mask); }
inline void write(float* to, Mask mask, Floats values) { _mm256_maskstore_ps(to, mask, values); }
inline Floats hide_others(Floats scores, Mask seen) { return _mm256_blendv_ps(all(-INFINITY), scores, (Floats)seen); }

inline Floats sums_of_neighbours(Floats low, Floats high) {
    return (Floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(low, high), _MM_SHUFFLE(3, 1, 2, 0));
}

#endif

// Adds the products of one vector of each.
inline Floats add_products(Floats sum, const float* one, const float* other, Mask mask) {
    return sum + read(one, mask) * read(other, mask);
}

#ifdef __AVX512BF16__
inline Floats read(const Bf16* from, Mask mask) { return widen(_mm256_maskz_loadu_epi16(mask, from)); }
inline void write(Bf16* to, Mask mask, Floats values) {
    _mm256_mask_storeu_epi16(to, mask, (__m256i)_mm512_cvtneps_pbh(values));
}
inline Floats add_products(Floats sum, const Bf16* one, const Bf16* other, Mask mask) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_maskz_loadu_epi16(mask, one),
                            (__m512bh)_mm512_maskz_loadu_epi16(mask, other));
}
#endif

// Lane n is the query's product with key n.
template <typename T>
inline Floats scores_of(const T* query, const T* keys, int64_t size) {
    Floats sums[LANES] = {};
    for (int64_t d = 0; d < size; d += sizeof(Floats) / sizeof(T))
#pragma GCC unroll 16
        for (int n = 0; n < LANES; n++)
            sums[n] = add_products(sums[n], query + d, keys + n * size + d, first(size - d));
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (int n = 0; n < count; n++) sums[n] = sums_of_neighbours(sums[2 * n], sums[2 * n + 1]);
    return sums[0];
}

// A row's pages lie anywhere, so the processor cannot foresee the next.
template <typename T>
inline void prefetch(const T* tokens, int64_t size) {
    for (int64_t at = 0; at < LANES * size; at += 64 / sizeof(T)) __builtin_prefetch(tokens + at);
}

// `Queries` neighbouring heads of one row. `weights` has room for each one's scores. A column is LANES tokens.
template <typename T, int Queries>
void attend(const PagedProblem& p, int64_t row, int64_t head, float* weights) {
    const int64_t length = p.lengths[row], oldest = p.window ? std::max<int64_t>(0, length - p.window) : 0;
    const int64_t start = oldest / LANES, stop = (length + LANES - 1) / LANES, room = p.width * PAGE;
    const int64_t *table = p.tables + row * p.width, first_page = head / (p.heads / p.key_heads) * p.pages;
    auto slot = [&](int64_t column) { return (first_page + table[column * LANES / PAGE]) * PAGE + column * LANES % PAGE; };
    auto keys = [&](int64_t column) { return (const T*)p.keys + slot(column) * p.size; };
    auto values = [&](int64_t column) { return (const T*)p.values + slot(column) * p.value_size; };
    const T* query = (const T*)p.query + (row * p.heads + head) * p.size;
    Floats highest[Queries];
    std::fill_n(highest, Queries, all(-INFINITY));
    for (int64_t column = start; column < stop; column++) {
        if (column + 1 < stop) prefetch(keys(column + 1), p.size);
        const Mask seen = first(length - column * LANES) & ~first(oldest - column * LANES);
        for (int q = 0; q < Queries; q++) {
            const Floats scaled = scores_of(query + q * p.size, keys(column), p.size) * float(p.scale * LOG2_E);
            const Floats scores = hide_others(scaled, seen);
            highest[q] = larger_of(highest[q], scores);
            write(weights + q * room + column * LANES, first(LANES), scores);
        }
    }
    prefetch(values(start), p.value_size);
    float factors[Queries];
    for (int q = 0; q < Queries; q++) {
        const float* lanes = (const float*)&highest[q];
        const float top = *std::max_element(lanes, lanes + LANES);
        Floats total = all(0);
        for (float* at = weights + q * room + start * LANES; at < weights + q * room + stop * LANES; at += LANES) {
            const Floats own = exp2(read(at, first(LANES)) - top);
            write(at, first(LANES), own);
            total += own;
        }
        for (int count = LANES / 2; count; count /= 2) total = sums_of_neighbours(total, total);
        factors[q] = 1 / total[0];
    }
    for (int64_t d = 0; d < p.value_size; d += VECTORS * LANES) {
        Floats sums[Queries][VECTORS] = {};
        Mask masks[VECTORS];
        for (int v = 0; v < VECTORS; v++) masks[v] = first(p.value_size - d - v * LANES);
        for (int64_t column = start; column < stop; column++) {
            if (!d && column + 1 < stop) prefetch(values(column + 1), p.value_size);
            const int64_t begin = std::max(oldest, column * LANES), end = std::min(length, (column + 1) * LANES);
            const T* value = values(column) + begin % LANES * p.value_size + d;
            for (int64_t token = begin; token < end; token++, value += p.value_size)
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++) {
                    const Floats own = read(value + v * LANES, masks[v]);
#pragma GCC unroll 4
                    for (int q = 0; q < Queries; q++) sums[q][v] += own * weights[q * room + token];
                }
        }
        T* output = (T*)p.output + (row * p.heads + head) * p.value_size + d;
#pragma GCC unroll 16
        for (int n = 0; n < Queries * VECTORS; n++) {
            const int q = n / VECTORS, v = n % VECTORS;
            write(output + q * p.value_size + v * LANES, masks[v], sums[q][v] * factors[q]);
        }
    }
}

template <typename T>
void attend_all(const PagedProblem& p) {
    constexpr decltype(&attend<T, 1>) by_count[MAX_QUERIES] = {attend<T, 1>, attend<T, 2>, attend<T, 3>, attend<T, 4>};
    const int64_t sharing = p.heads / p.key_heads;
#pragma omp parallel num_threads(p.threads)
    {
        std::vector<float> weights(MAX_QUERIES * p.width * PAGE);
        // Rows that share pages are neighbours, so within one key head those pages stay in the cache.
#pragma omp for collapse(2) schedule(guided)
        for (int64_t key_head = 0; key_head < p.key_heads; key_head++)
            for (int64_t row = 0; row < p.rows; row++)
                for (int64_t q = 0; q < sharing; q += MAX_QUERIES)
                    by_count[std::min<int64_t>(MAX_QUERIES, sharing - q) - 1](p, row, key_head * sharing + q,
                                                                              weights.data());
    }
}

}  // namespace

#ifdef __AVX512BF16__
extern "C" void paged_attention_bf16(const PagedProblem* p) { attend_all<Bf16>(*p); }
#endif
extern "C" void paged_attention_fp32(const PagedProblem* p) { attend_all<float>(*p); }
