// Unpacking NF4 weights, and multiplying a few rows by them without writing the unpacked matrix to memory.
#include <vector>

#include "vectors.h"

namespace {

constexpr int64_t BLOCK = 64;
// The product unpacks this many rows of the weight at once, which stay in the cache, and takes as many of the input.
constexpr int TILE = 4;
// For fewer weights, waking the other threads takes longer than the work.
constexpr int64_t WORTH_SHARING = 1 << 16;

struct Packed {
    const uint8_t* codes;
    const float* scales;
    const float* levels;

    // A block's 16 possible values fill one register, and each code picks from that.
    void unpack(int64_t first, int64_t count, Bf16* to) const {
        const Floats unscaled = _mm512_loadu_ps(levels);
        const uint8_t* from = codes + first * BLOCK / 2;
        for (const float *scale = scales + first, *end = scale + count; scale < end; scale++) {
            const Floats values = unscaled * *scale;
            // Twice over, since the permutation reads five bits of each index.
            const __m512i table = (__m512i)_mm512_cvtne2ps_pbh(values, values);
            for (int part = 0; part < 2; part++, from += LANES, to += 2 * LANES) {
                const __m512i bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from));
                const __m512i indices = _mm512_srli_epi32(bytes, 4) | _mm512_slli_epi32(bytes, 16);
                _mm512_storeu_si512(to, _mm512_permutexvar_epi16(indices, table));
            }
        }
    }

    void unpack(int64_t first, int64_t count, float* to) const {
        const Floats unscaled = _mm512_loadu_ps(levels);
        const __m512i shifts = _mm512_set1_epi64(4);
        const uint8_t* from = codes + first * BLOCK / 2;
        for (const float *scale = scales + first, *end = scale + count; scale < end; scale++) {
            const Floats table = unscaled * *scale;
            for (int part = 0; part < 4; part++, from += LANES / 2, to += LANES) {
                const __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
                const __m512i twice = _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, bytes));
                _mm512_storeu_ps(to, _mm512_permutexvar_ps(_mm512_srlv_epi32(twice, shifts), table));
            }
        }
    }
};

template <typename Value>
void unpack(int64_t threads, Packed packed, int64_t blocks, Value* to) {
    constexpr int64_t AT_ONCE = 256;
#pragma omp parallel for num_threads(threads) if (blocks * BLOCK > WORTH_SHARING)
    for (int64_t first = 0; first < blocks; first += AT_ONCE)
        packed.unpack(first, std::min(AT_ONCE, blocks - first), to + first * BLOCK);
}

inline Floats add_products(Floats sum, const float* x, const float* weights) {
    return sum + _mm512_loadu_ps(x) * _mm512_loadu_ps(weights);
}

inline Floats add_products(Floats sum, const Bf16* x, const Bf16* weights) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_loadu_si512(x), (__m512bh)_mm512_loadu_si512(weights));
}

// The sum of each of four vectors' lanes.
inline __m128 totals(Floats a, Floats b, Floats c, Floats d) {
    const Floats ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const Floats cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    const Floats quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// ROWS rows of the input by TILE rows of the weight. `wanted` marks those of the latter that exist.
template <int ROWS, typename Value>
inline void multiply_tile(const Value* x, const Value* weights, int64_t in, int64_t out, __mmask8 wanted, float* to) {
    Floats sums[ROWS][TILE] = {};
    for (int64_t at = 0; at < in; at += sizeof(Floats) / sizeof(Value))
#pragma GCC unroll 4
        for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 4
            for (int column = 0; column < TILE; column++)
                sums[row][column] = add_products(sums[row][column], x + row * in + at, weights + column * in + at);
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; row++)
        _mm_mask_storeu_ps(to + row * out, wanted, totals(sums[row][0], sums[row][1], sums[row][2], sums[row][3]));
}

struct Sizes {
    int64_t matrices, out, in;
};

template <typename Value>
void multiply(int64_t threads, Packed packed, Sizes sizes, const int32_t* ends, const Value* x, float* to) {
    const int64_t out = sizes.out, in = sizes.in;
#pragma omp parallel num_threads(threads) if (sizes.matrices * out * in > WORTH_SHARING)
    {
        struct alignas(64) Line {
            char bytes[64];
        };
        std::vector<Line> buffer(TILE * in * sizeof(Value) / sizeof(Line));
        Value* weights = (Value*)buffer.data();
        for (int64_t matrix = 0; matrix < sizes.matrices; matrix++) {
            const int64_t start = matrix ? ends[matrix - 1] : 0, end = ends[matrix];
            if (start == end) continue;
#pragma omp for nowait
            for (int64_t column = 0; column < out; column += TILE) {
                const int64_t columns = std::min<int64_t>(TILE, out - column);
                const __mmask8 wanted = (1 << columns) - 1;
                packed.unpack((matrix * out + column) * in / BLOCK, columns * in / BLOCK, weights);
                int64_t row = start;
                for (; row + TILE <= end; row += TILE)
                    multiply_tile<TILE>(x + row * in, weights, in, out, wanted, to + row * out + column);
                for (; row < end; row++)
                    multiply_tile<1>(x + row * in, weights, in, out, wanted, to + row * out + column);
            }
        }
    }
}

}  // namespace

extern "C" {

void nf4_unpack(int64_t threads, int64_t is_bf16, const uint8_t* codes, const float* scales, const float* levels,
                int64_t blocks, void* to) {
    const Packed packed{codes, scales, levels};
    is_bf16 ? unpack(threads, packed, blocks, (Bf16*)to) : unpack(threads, packed, blocks, (float*)to);
}

// Matrix m of the stack, which is (out, in), multiplies the rows of `x` from ends[m - 1] up to ends[m].
void nf4_product(int64_t threads, int64_t is_bf16, const uint8_t* codes, const float* scales, const float* levels,
                 int64_t matrices, int64_t out, int64_t in, const int32_t* ends, const void* x, float* to) {
    const Packed packed{codes, scales, levels};
    const Sizes sizes{matrices, out, in};
    is_bf16 ? multiply(threads, packed, sizes, ends, (const Bf16*)x, to)
            : multiply(threads, packed, sizes, ends, (const float*)x, to);
}
}
