// The forest's attention, forward and backward, with scores in fp32 and memory that is linear in the nodes.
//
// A row is one query head of one node. The rows of a key head are cut into blocks, and a block's rows lie across the
// vector lanes. So scores are (keys, rows), and the softmax needs no sum across lanes.
#include <vector>

#include "operands.h"

namespace {

// `attention.py` has the same fields. States are contiguous, and (nodes, their heads, size).
struct Problem {
    int64_t nodes, padded_nodes, heads, key_heads, size, window, parts, threads;
    double scale;
    // (padded_nodes,). The padding has an end of 0, so no node sees it.
    const int32_t *end, *positions;
    const Value *query, *key, *value, *output_grad;
    Value *output, *query_grad, *key_grad, *value_grad;
    // (key heads, blocks, ROWS): the base-2 logarithm of each row's sum of weights.
    float* totals;
    // (3, key heads, padded nodes, size): see `lay_out`.
    Value* by_head;
    // (key heads, parts, 2, padded nodes, size). Each part of a head's blocks sums its own key and value gradients.
    float* sums;
};

constexpr int ROWS = 64, VECTORS = ROWS / LANES;
// Keys are skipped a tile at a time, and met a chunk at a time.
constexpr int TILE = 16, CHUNK = 64;
constexpr int MAX_SIZE = 512;
constexpr float UNSEEN = -1e30f;

// c[m][lane] (+)= the sum over k of the word a[m, k] times the word b[k][lane]. `count` is a multiple of 4.
template <int Vectors, bool Adds>
inline void multiply_strip(float* c, int c_step, int count, const Word* a, int a_step, int a_inner, const Word* b,
                           int b_step, int depth) {
    for (int m = 0; m < count; m += 4, c += 4 * c_step, a += 4 * a_step) {
        Floats sums[4][Vectors];
#pragma GCC unroll 16
        for (int n = 0; n < 4 * Vectors; n++)
            sums[n % 4][n / 4] = Adds ? load(c + n % 4 * c_step + n / 4 * LANES) : all(0);
        for (int k = 0; k < depth; k++) {
#pragma GCC unroll 16
            for (int n = 0; n < 4 * Vectors; n++)
                sums[n % 4][n / 4] = add_product(sums[n % 4][n / 4], a + n % 4 * a_step + k * a_inner,
                                                 load(b + k * b_step + n / 4 * LANES));
        }
#pragma GCC unroll 16
        for (int n = 0; n < 4 * Vectors; n++) store(c + n % 4 * c_step + n / 4 * LANES, sums[n % 4][n / 4]);
    }
}

// The same for all of the `width` lanes of `b` and `c`, which is a multiple of 32.
template <bool Adds>
inline void multiply(float* c, int width, int count, const Word* a, int a_step, int a_inner, const Word* b, int depth) {
    int lane = 0;
    for (; lane + TILE_VECTORS * LANES <= width; lane += TILE_VECTORS * LANES)
        multiply_strip<TILE_VECTORS, Adds>(c + lane, width, count, a, a_step, a_inner, b + lane, width, depth);
    if (lane < width) multiply_strip<2, Adds>(c + lane, width, count, a, a_step, a_inner, b + lane, width, depth);
}

inline int64_t blocks_of(const Problem& p) { return (p.nodes * (p.heads / p.key_heads) + ROWS - 1) / ROWS; }

inline Value* by_head(const Problem& p, int which, int64_t head) {
    return p.by_head + (which * p.key_heads + head) * p.padded_nodes * p.size;
}

// One head's keys, its values, and a third array whose words hold neighbouring nodes. That holds the values
// for the forward pass. For the backward pass it holds the keys less their mean: a row's score gradients sum to zero
// only before they are rounded, so an offset that all keys share would leak into the query's gradient.
void lay_out(const Problem& p, int64_t head, bool is_backward) {
    Value *keys = by_head(p, 0, head), *values = by_head(p, 1, head);
    for (auto [from, to] : {std::pair{p.key, keys}, std::pair{p.value, values}}) {
        for (int64_t node = 0; node < p.nodes; node++)
            std::copy_n(from + (node * p.key_heads + head) * p.size, p.size, to + node * p.size);
        std::fill(to + p.nodes * p.size, to + p.padded_nodes * p.size, 0);
    }
    Floats mean[MAX_SIZE / LANES] = {};
    for (int64_t node = 0; is_backward && node < p.nodes; node++)
        for (int d = 0; d < p.size; d += LANES) mean[d / LANES] += load(keys + node * p.size + d) * (1.0f / p.nodes);
    const Value* from = is_backward ? keys : values;
    Word* to = (Word*)by_head(p, 2, head);
    for (int64_t node = 0; node < p.padded_nodes; node += PER_WORD, from += PER_WORD * p.size, to += p.size)
        for (int d = 0; d < p.size; d += LANES)
            store(to + d, words_of([&](int n) { return load(from + n * p.size + d) - mean[d / LANES]; }));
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

    // Lane by lane, `seen` where the row sees the key, and elsewhere `unseen`.
    Floats if_seen(int key, int vector, Floats seen, Floats unseen) const {
        const Ints own = ((const Ints*)nodes)[vector], before_window = ((const Ints*)oldest)[vector];
        seen = own >= key ? seen : unseen;
        seen = own < p.end[key] ? seen : unseen;
        return before_window < p.positions[key] ? seen : unseen;
    }

    // Calls `meet(first key, keys)` for each chunk of neighbouring tiles that a row may see.
    template <typename Meet>
    void for_each_chunk(Meet meet) const {
        const int32_t earliest = *std::min_element(oldest, oldest + ROWS);
        int start = 0, stop = 0;
        for (int tile = 0; tile <= nodes[ROWS - 1]; tile += TILE) {
            int is_in_sight = 0;
            for (int n = 0; n < TILE; n++)
                is_in_sight |= (p.end[tile + n] > nodes[0]) & (p.positions[tile + n] > earliest);
            if (!is_in_sight) continue;
            if (tile != stop || stop - start == CHUNK) {
                if (stop > start) meet(start, stop - start);
                start = tile;
            }
            stop = tile + TILE;
        }
        meet(start, stop - start);
    }

    // (size / PER_WORD, ROWS), with neighbouring dimensions in a word.
    void read_across(const Value* states, Word* to) const {
        for (int lane = 0; lane < ROWS; lane += LANES)
            for (int d = 0; d < p.size; d += PER_VECTOR) {
                Words square[LANES];
                for (int n = 0; n < LANES; n++) square[n] = load((const Word*)(states + offsets[lane + n] + d));
                transpose(square);
                for (int n = 0; n < LANES; n++) store(to + (d / PER_WORD + n) * ROWS + lane, square[n]);
            }
    }

    // (ROWS / PER_WORD, size), with neighbouring rows in a word, and zeros for the rows that do not exist.
    void read_along(const Value* states, Word* to) const {
        auto row = [&](int lane, int d) { return lane < count ? load(states + offsets[lane] + d) : all(0); };
        for (int lane = 0; lane < ROWS; lane += PER_WORD)
            for (int d = 0; d < p.size; d += LANES)
                store(to + lane / PER_WORD * p.size + d, words_of([&](int n) { return row(lane + n, d); }));
    }

    // From (size, VECTORS), times a factor for each row.
    void write(const Floats* from, const Floats* factors, Value* states) const {
        for (int v = 0; v * LANES < count; v++)
            for (int d = 0; d < p.size; d += PER_VECTOR) {
                Words square[LANES];
                for (int n = 0; n < LANES; n++) {
                    const Floats* own = from + (d + PER_WORD * n) * VECTORS + v;
                    square[n] = words_of([&](int next) { return own[next * VECTORS] * factors[v]; });
                }
                transpose(square);
                for (int n = 0; n < LANES && v * LANES + n < count; n++)
                    store((Word*)(states + offsets[v * LANES + n] + d), square[n]);
            }
    }
};

struct alignas(Floats) Line {
    float values[LANES];
};

// A thread's buffers that grow with the head size, and would not fit a small stack.
struct Scratch {
    std::vector<Line> lines;
    int64_t size;

    explicit Scratch(int64_t size) : lines((1 + 4 / PER_WORD) * size * VECTORS), size(size) {}
    Floats* sums() { return (Floats*)lines.data(); }
    Word* rows(int which) { return (Word*)(lines.data() + size * VECTORS) + which * size * ROWS / PER_WORD; }
};

// (keys, ROWS): each key's, or each value's, product with each row.
inline void products(const Problem& p, const Value* states, int first, int keys, const Word* rows,
                     Floats (*to)[VECTORS]) {
    const int words = p.size / PER_WORD;
    multiply<false>((float*)to, ROWS, keys, (const Word*)(states + first * p.size), words, 1, rows, words);
}

// Adds to (size, ROWS) the states of the keys, each times its weight for the row.
inline void add_weighted(const Problem& p, int64_t head, int first, int keys, const Words (*weights)[VECTORS],
                         Floats* to) {
    const Word* states = (const Word*)by_head(p, 2, head) + first / PER_WORD * p.size;
    multiply<true>((float*)to, ROWS, p.size, states, 1, p.size, (const Word*)weights, keys / PER_WORD);
}

// Adds to (keys, size) the rows, each times its weight for the key.
inline void add_rows(const Problem& p, int keys, const Value (*weights)[ROWS], const Word* rows, float* to) {
    multiply<true>(to, p.size, keys, (const Word*)weights, ROWS / PER_WORD, 1, rows, ROWS / PER_WORD);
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
        Words weights[CHUNK / PER_WORD][VECTORS];
        products(p, by_head(p, 0, head), first, keys, scratch.rows(0), scores);
        for (int v = 0; v < VECTORS; v++) {
            Floats top = highest[v], sum = all(0);
            for (int k = 0; k < keys; k++) {
                scores[k][v] = block.if_seen(first + k, v, scores[k][v] * scale, all(-INFINITY));
                top = larger_of(top, scores[k][v]);
            }
            for (int k = 0; k < keys; k += PER_WORD) {
                Floats own[PER_WORD];
                for (int n = 0; n < PER_WORD; n++) sum += own[n] = exp2(scores[k + n][v] - top);
                weights[k / PER_WORD][v] = words_of([&](int n) { return own[n]; });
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
        mean_grad[lane / LANES][lane % LANES] = sum_of(sum);
    }
    block.read_across(p.query, scratch.rows(0));
    block.read_across(p.output_grad, scratch.rows(1));
    block.read_along(p.query, scratch.rows(2));
    block.read_along(p.output_grad, scratch.rows(3));
    block.for_each_chunk([&](int first, int keys) {
        Floats scores[CHUNK][VECTORS], grads[CHUNK][VECTORS];
        alignas(64) Value weights[CHUNK][ROWS], score_grads[CHUNK][ROWS];
        Words grad_words[CHUNK / PER_WORD][VECTORS];
        products(p, by_head(p, 0, head), first, keys, scratch.rows(0), scores);
        products(p, by_head(p, 1, head), first, keys, scratch.rows(1), grads);
        for (int k = 0; k < keys; k++)
            for (int v = 0; v < VECTORS; v++) {
                const Floats logarithm = scores[k][v] * scale - load(totals + v * LANES);
                const Floats weight = block.if_seen(first + k, v, exp2(logarithm), all(0));
                grads[k][v] = weight * (grads[k][v] - mean_grad[v]);
                store(weights[k] + v * LANES, weight);
                store(score_grads[k] + v * LANES, grads[k][v]);
                if ((k + 1) % PER_WORD == 0)
                    grad_words[k / PER_WORD][v] = words_of([&](int n) { return grads[k + 1 - PER_WORD + n][v]; });
            }
        add_weighted(p, head, first, keys, grad_words, query_grad);
        add_rows(p, keys, score_grads, scratch.rows(2), sums + first * p.size);
        add_rows(p, keys, weights, scratch.rows(3), sums + (p.padded_nodes + first) * p.size);
    });
    block.write(query_grad, factors, p.query_grad);
}

}  // namespace

EXPORTED(attention_forward)(const void* problem) {
    const Problem& p = *(const Problem*)problem;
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

EXPORTED(attention_backward)(const void* problem) {
    const Problem& p = *(const Problem*)problem;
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
                    key += load(own), value += load(own + area);
                store(p.key_grad + row * p.size + d, key * (float)p.scale);
                store(p.value_grad + row * p.size + d, value);
            }
    }
}
