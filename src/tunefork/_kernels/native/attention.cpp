// The forest's attention, forward and backward, with scores in fp32 and memory that is linear in the nodes.
//
// A row is one query head of one node. The rows of a key head are cut into blocks, and a block's rows lie across the
// vector lanes. So scores are (keys, rows), and the softmax needs no sum across lanes.
#include <vector>

#include "vectors.h"

// `attention.py` has the same fields. States are contiguous, and (nodes, their heads, size).
struct Problem {
    int64_t nodes, padded_nodes, heads, key_heads, size, window, parts, threads;
    double scale;
    // (padded_nodes,). The padding has an end of 0, so no node sees it.
    const int32_t *end, *positions;
    const Bf16 *query, *key, *value, *output_grad;
    Bf16 *output, *query_grad, *key_grad, *value_grad;
    // (key heads, blocks, ROWS): the base-2 logarithm of each row's sum of weights.
    float* totals;
    // (3, key heads, padded nodes, size): see `lay_out`.
    Bf16* by_head;
    // (key heads, parts, 2, padded nodes, size). Each part of a head's blocks sums its own key and value gradients.
    float* sums;
};

namespace {

constexpr int ROWS = 64, VECTORS = ROWS / LANES;
// Keys are skipped a tile at a time, and met a chunk at a time.
constexpr int TILE = 16, CHUNK = 64;
constexpr int MAX_SIZE = 512;
constexpr float UNSEEN = -1e30f;

// c[m][lane] (+)= the sum over k of the pair a[m, k] times the pair b[k][lane]. `count` is a multiple of 4.
template <int Vectors, bool Adds>
inline void multiply(float* c, int c_step, int count, const Pair* a, int a_step, int a_inner, const Pair* b, int b_step,
                     int depth) {
    for (int m = 0; m < count; m += 4, c += 4 * c_step, a += 4 * a_step) {
        Floats sums[4][Vectors];
#pragma GCC unroll 16
        for (int n = 0; n < 4 * Vectors; n++)
            sums[n % 4][n / 4] = Adds ? _mm512_loadu_ps(c + n % 4 * c_step + n / 4 * LANES) : all(0);
        for (int k = 0; k < depth; k++) {
#pragma GCC unroll 16
            for (int n = 0; n < 4 * Vectors; n++)
                sums[n % 4][n / 4] =
                    _mm512_dpbf16_ps(sums[n % 4][n / 4], (__m512bh)_mm512_set1_epi32(a[n % 4 * a_step + k * a_inner]),
                                     (__m512bh)_mm512_loadu_si512(b + k * b_step + n / 4 * LANES));
        }
#pragma GCC unroll 16
        for (int n = 0; n < 4 * Vectors; n++) _mm512_storeu_ps(c + n % 4 * c_step + n / 4 * LANES, sums[n % 4][n / 4]);
    }
}

// Lane by lane, the pair of `first` and `second`.
inline __m512i paired(Floats first, Floats second) {
    const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                                           21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return _mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

// Four perfect shuffles transpose 16 by 16 pairs.
inline void transpose(__m512i* rows) {
    const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    for (int round = 0; round < 4; round++) {
        __m512i next[LANES];
        for (int n = 0; n < LANES; n++)
            next[n] = _mm512_permutex2var_epi32(rows[n / 2], n % 2 ? high : low, rows[n / 2 + 8]);
        std::copy(next, next + LANES, rows);
    }
}

inline int64_t blocks_of(const Problem& p) { return (p.nodes * (p.heads / p.key_heads) + ROWS - 1) / ROWS; }

inline Bf16* by_head(const Problem& p, int which, int64_t head) {
    return p.by_head + (which * p.key_heads + head) * p.padded_nodes * p.size;
}

// One head's keys, its values, and a third array in which each two neighbouring nodes are paired. That holds the values
// for the forward pass. For the backward pass it holds the keys less their mean: a row's score gradients sum to zero
// only before they are rounded, so an offset that all keys share would leak into the query's gradient.
void lay_out(const Problem& p, int64_t head, bool is_backward) {
    Bf16 *keys = by_head(p, 0, head), *values = by_head(p, 1, head);
    for (auto [from, to] : {std::pair{p.key, keys}, std::pair{p.value, values}}) {
        for (int64_t node = 0; node < p.nodes; node++)
            std::copy_n(from + (node * p.key_heads + head) * p.size, p.size, to + node * p.size);
        std::fill(to + p.nodes * p.size, to + p.padded_nodes * p.size, 0);
    }
    Floats mean[MAX_SIZE / LANES] = {};
    for (int64_t node = 0; is_backward && node < p.nodes; node++)
        for (int d = 0; d < p.size; d += LANES) mean[d / LANES] += load(keys + node * p.size + d) * (1.0f / p.nodes);
    const Bf16* from = is_backward ? keys : values;
    Pair* to = (Pair*)by_head(p, 2, head);
    for (int64_t node = 0; node < p.padded_nodes; node += 2, from += 2 * p.size, to += p.size)
        for (int d = 0; d < p.size; d += LANES)
            _mm512_storeu_si512(to + d,
                                paired(load(from + d) - mean[d / LANES], load(from + p.size + d) - mean[d / LANES]));
}

struct Block {
    const Problem& p;
    // The rows that exist. The lanes past them repeat the last row.
    int count;
    int64_t offsets[ROWS];
    alignas(64) int32_t nodes[ROWS], oldest[ROWS];

    Block(const Problem& p, int64_t head, int64_t index) : p(p) {
        const int64_t sharing = p.heads / p.key_heads;
        count = std::min<int64_t>(ROWS, p.nodes * sharing - index * ROWS);
        for (int lane = 0; lane < ROWS; lane++) {
            const int64_t row = index * ROWS + std::min(lane, count - 1);
            nodes[lane] = row / sharing;
            offsets[lane] = (nodes[lane] * p.heads + head * sharing + row % sharing) * p.size;
            oldest[lane] = p.window ? p.positions[nodes[lane]] - p.window : -1;
        }
    }

    __mmask16 sees(int key, int vector) const {
        const __m512i own = _mm512_load_si512(nodes + vector * LANES);
        __mmask16 mask = _mm512_cmpge_epi32_mask(own, _mm512_set1_epi32(key));
        mask = _mm512_mask_cmplt_epi32_mask(mask, own, _mm512_set1_epi32(p.end[key]));
        return _mm512_mask_cmplt_epi32_mask(mask, _mm512_load_si512(oldest + vector * LANES),
                                            _mm512_set1_epi32(p.positions[key]));
    }

    // Calls `meet(first key, keys)` for each chunk of neighbouring tiles that a row may see.
    template <typename Meet>
    void for_each_chunk(Meet meet) const {
        const __m512i first = _mm512_set1_epi32(nodes[0]);
        const __m512i earliest = _mm512_set1_epi32(*std::min_element(oldest, oldest + ROWS));
        int start = 0, stop = 0;
        for (int tile = 0; tile <= nodes[ROWS - 1]; tile += TILE) {
            const __mmask16 is_open = _mm512_cmpgt_epi32_mask(_mm512_loadu_si512(p.end + tile), first);
            if (!_mm512_mask_cmpgt_epi32_mask(is_open, _mm512_loadu_si512(p.positions + tile), earliest)) continue;
            if (tile != stop || stop - start == CHUNK) {
                if (stop > start) meet(start, stop - start);
                start = tile;
            }
            stop = tile + TILE;
        }
        meet(start, stop - start);
    }

    // (size / 2, ROWS), with neighbouring dimensions paired.
    void read_across(const Bf16* states, Pair* to) const {
        for (int lane = 0; lane < ROWS; lane += LANES)
            for (int d = 0; d < p.size; d += 2 * LANES) {
                __m512i square[LANES];
                for (int n = 0; n < LANES; n++) square[n] = _mm512_loadu_si512(states + offsets[lane + n] + d);
                transpose(square);
                for (int n = 0; n < LANES; n++) _mm512_storeu_si512(to + (d / 2 + n) * ROWS + lane, square[n]);
            }
    }

    // (ROWS / 2, size), with neighbouring rows paired, and zeros for the rows that do not exist.
    void read_along(const Bf16* states, Pair* to) const {
        auto row = [&](int lane, int d) { return lane < count ? load(states + offsets[lane] + d) : all(0); };
        for (int lane = 0; lane < ROWS; lane += 2)
            for (int d = 0; d < p.size; d += LANES)
                _mm512_storeu_si512(to + lane / 2 * p.size + d, paired(row(lane, d), row(lane + 1, d)));
    }

    // From (size, VECTORS), times a factor for each row.
    void write(const Floats* from, const Floats* factors, Bf16* states) const {
        for (int v = 0; v * LANES < count; v++)
            for (int d = 0; d < p.size; d += 2 * LANES) {
                __m512i square[LANES];
                for (int n = 0; n < LANES; n++) {
                    const Floats* own = from + (d + 2 * n) * VECTORS + v;
                    square[n] = paired(own[0] * factors[v], own[VECTORS] * factors[v]);
                }
                transpose(square);
                for (int n = 0; n < LANES && v * LANES + n < count; n++)
                    _mm512_storeu_si512(states + offsets[v * LANES + n] + d, square[n]);
            }
    }
};

struct alignas(64) Line {
    float values[LANES];
};

// A thread's buffers that grow with the head size, and would not fit a small stack.
struct Scratch {
    std::vector<Line> lines;
    int64_t size;

    explicit Scratch(int64_t size) : lines(3 * size * VECTORS), size(size) {}
    Floats* sums() { return (Floats*)lines.data(); }
    Pair* rows(int which) { return (Pair*)(lines.data() + size * VECTORS) + which * size * ROWS / 2; }
};

// (keys, ROWS): each key's, or each value's, product with each row.
inline void products(const Problem& p, const Bf16* states, int first, int keys, const Pair* rows,
                     Floats (*to)[VECTORS]) {
    multiply<VECTORS, false>((float*)to, ROWS, keys, (const Pair*)(states + first * p.size), p.size / 2, 1, rows, ROWS,
                             p.size / 2);
}

// Adds to (size, ROWS) the paired states of the keys, each times its weight for the row.
inline void add_weighted(const Problem& p, int64_t head, int first, int keys, const __m512i (*weights)[VECTORS],
                         Floats* to) {
    const Pair* states = (const Pair*)by_head(p, 2, head) + first / 2 * p.size;
    multiply<VECTORS, true>((float*)to, ROWS, p.size, states, 1, p.size, (const Pair*)weights, ROWS, keys / 2);
}

// Adds to (keys, size) the paired rows, each times its weight for the key.
inline void add_rows(const Problem& p, int keys, const Bf16 (*weights)[ROWS], const Pair* rows, float* to) {
    int d = 0;
    for (; d + 4 * LANES <= p.size; d += 4 * LANES)
        multiply<4, true>(to + d, p.size, keys, (const Pair*)weights, ROWS / 2, 1, rows + d, p.size, ROWS / 2);
    if (d < p.size)
        multiply<2, true>(to + d, p.size, keys, (const Pair*)weights, ROWS / 2, 1, rows + d, p.size, ROWS / 2);
}

void forward_block(const Problem& p, int64_t head, int64_t index, Scratch& scratch) {
    const Block block(p, head, index);
    const float scale = p.scale * LOG2_E;
    Floats *output = scratch.sums(), highest[VECTORS], total[VECTORS] = {};
    std::fill_n(output, p.size * VECTORS, all(0));
    std::fill_n(highest, VECTORS, all(UNSEEN));
    block.read_across(p.query, scratch.rows(0));
    block.for_each_chunk([&](int first, int keys) {
        Floats scores[CHUNK][VECTORS];
        __m512i weights[CHUNK / 2][VECTORS];
        products(p, by_head(p, 0, head), first, keys, scratch.rows(0), scores);
        for (int v = 0; v < VECTORS; v++) {
            Floats top = highest[v], sum = all(0);
            for (int k = 0; k < keys; k++) {
                scores[k][v] = _mm512_mask_mul_ps(all(-INFINITY), block.sees(first + k, v), scores[k][v], all(scale));
                top = _mm512_max_ps(top, scores[k][v]);
            }
            for (int k = 0; k < keys; k += 2) {
                const Floats even = exp2(scores[k][v] - top), odd = exp2(scores[k + 1][v] - top);
                sum += even + odd;
                weights[k / 2][v] = paired(even, odd);
            }
            const Floats shrink = exp2(highest[v] - top);
            for (int d = 0; d < p.size; d++) output[d * VECTORS + v] *= shrink;
            total[v] = total[v] * shrink + sum;
            highest[v] = top;
        }
        add_weighted(p, head, first, keys, weights, output);
    });
    float* totals = p.totals + (head * blocks_of(p) + index) * ROWS;
    for (int lane = 0; lane < ROWS; lane++)
        totals[lane] = highest[lane / LANES][lane % LANES] + std::log2(total[lane / LANES][lane % LANES]);
    for (Floats& each : total) each = 1 / each;
    block.write(output, total, p.output);
}

void backward_block(const Problem& p, int64_t head, int64_t index, Scratch& scratch, float* sums) {
    const Block block(p, head, index);
    const float scale = p.scale * LOG2_E;
    const float* totals = p.totals + (head * blocks_of(p) + index) * ROWS;
    Floats *query_grad = scratch.sums(), mean_grad[VECTORS], factors[VECTORS];
    std::fill_n(query_grad, p.size * VECTORS, all(0));
    std::fill_n(factors, VECTORS, all(p.scale));
    for (int lane = 0; lane < ROWS; lane++) {
        Floats sum = all(0);
        for (int64_t d = block.offsets[lane]; d < block.offsets[lane] + p.size; d += LANES)
            sum += load(p.output + d) * load(p.output_grad + d);
        mean_grad[lane / LANES][lane % LANES] = _mm512_reduce_add_ps(sum);
    }
    block.read_across(p.query, scratch.rows(0));
    block.read_across(p.output_grad, scratch.rows(1));
    block.read_along(p.query, scratch.rows(2));
    block.read_along(p.output_grad, scratch.rows(3));
    block.for_each_chunk([&](int first, int keys) {
        Floats scores[CHUNK][VECTORS], grads[CHUNK][VECTORS];
        alignas(64) Bf16 weights[CHUNK][ROWS], score_grads[CHUNK][ROWS];
        __m512i paired_grads[CHUNK / 2][VECTORS];
        products(p, by_head(p, 0, head), first, keys, scratch.rows(0), scores);
        products(p, by_head(p, 1, head), first, keys, scratch.rows(1), grads);
        for (int k = 0; k < keys; k++)
            for (int v = 0; v < VECTORS; v++) {
                const Floats logarithm = scores[k][v] * scale - _mm512_loadu_ps(totals + v * LANES);
                const Floats weight = _mm512_maskz_mov_ps(block.sees(first + k, v), exp2(logarithm));
                grads[k][v] = weight * (grads[k][v] - mean_grad[v]);
                store(weights[k] + v * LANES, weight);
                store(score_grads[k] + v * LANES, grads[k][v]);
                if (k % 2) paired_grads[k / 2][v] = paired(grads[k - 1][v], grads[k][v]);
            }
        add_weighted(p, head, first, keys, paired_grads, query_grad);
        add_rows(p, keys, score_grads, scratch.rows(2), sums + first * p.size);
        add_rows(p, keys, weights, scratch.rows(3), sums + (p.padded_nodes + first) * p.size);
    });
    block.write(query_grad, factors, p.query_grad);
}

}  // namespace

extern "C" void attention_forward(const Problem& p) {
    const int64_t blocks = blocks_of(p);
#pragma omp parallel num_threads(p.threads)
    {
        Scratch scratch(p.size);
#pragma omp for
        for (int64_t head = 0; head < p.key_heads; head++) lay_out(p, head, false);
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < p.key_heads * blocks; task++)
            forward_block(p, task / blocks, task % blocks, scratch);
    }
}

extern "C" void attention_backward(const Problem& p) {
    const int64_t blocks = blocks_of(p), area = p.padded_nodes * p.size;
#pragma omp parallel num_threads(p.threads)
    {
        Scratch scratch(p.size);
#pragma omp for
        for (int64_t head = 0; head < p.key_heads; head++) lay_out(p, head, true);
        // A part's blocks are fixed, so the order of the sums does not depend on timing.
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < p.key_heads * p.parts; task++) {
            float* sums = p.sums + task * 2 * area;
            std::fill_n(sums, 2 * area, 0);
            for (int64_t index = task % p.parts; index < blocks; index += p.parts)
                backward_block(p, task / p.parts, index, scratch, sums);
        }
#pragma omp for
        for (int64_t row = 0; row < p.nodes * p.key_heads; row++)
            for (int d = 0; d < p.size; d += LANES) {
                const float* own = p.sums + row % p.key_heads * p.parts * 2 * area + row / p.key_heads * p.size + d;
                Floats key = all(0), value = all(0);
                for (int64_t part = 0; part < p.parts; part++, own += 2 * area)
                    key += _mm512_loadu_ps(own), value += _mm512_loadu_ps(own + area);
                store(p.key_grad + row * p.size + d, key * (float)p.scale);
                store(p.value_grad + row * p.size + d, value);
            }
    }
}
