// A sum of matrix products, which is added up in fp32 and rounded once.
//
// A task is a block of the output. It packs a stretch of the right operands, which then stays in the L2 cache while the
// left operands' rows pass by as they are. So no packed copy of a weight outlives the call.
#include <memory>
#include <vector>

#include "operands.h"

namespace {

// `left` of (rows, depth) times `right` of (depth, columns). `product.py` has the same fields.
struct Term {
    const Value *left, *right;
    // One of the right operand's two steps is 1.
    int64_t depth, left_step, column_step, depth_step;
};

struct Sum {
    const Term* terms;
    const float* bias;
    Value* output;
    int64_t term_count, rows, columns, threads;
    // Of the first term.
    double scale;
};

// A tile of TILE_ROWS by PANEL sums fills three quarters of the registers.
constexpr int TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES;
// The most that a task takes, and the most depth that it packs at once.
constexpr int TASK_ROWS = 256 * TILE_ROWS, TASK_COLUMNS = 6 * PANEL, DEPTH = 384 * PER_WORD;
// For fewer multiplications, waking the other threads takes longer than the work.
constexpr int64_t WORTH_SHARING = 1 << 20;

inline int at_most(int64_t count, int limit) { return std::clamp<int64_t>(count, 0, limit); }

// Part of a term's depth, and where its packed words start in a panel.
struct Stretch {
    Term term;
    int offset;
    float scale;
};

// Stretches that are packed together.
using Pass = std::vector<Stretch>;

std::vector<Pass> passes_of(const Sum& sum) {
    std::vector<Pass> passes(1);
    int used = 0;
    for (int64_t index = 0; index < sum.term_count; index++)
        for (Term rest = sum.terms[index]; rest.depth;) {
            if (used == DEPTH) passes.emplace_back(), used = 0;
            Term part = rest;
            part.depth = std::min<int64_t>(rest.depth, DEPTH - used);
            rest.depth -= part.depth, rest.left += part.depth, rest.right += part.depth * rest.depth_step;
            passes.back().push_back({part, used / PER_WORD, index == 0 && !rest.depth ? float(sum.scale) : 1});
            used += units_in(part.depth, PER_VECTOR) * PER_VECTOR;
        }
    return passes;
}

// For each word of depth, the words of a panel's columns. Whatever lies outside the operand is zero.
using Panel = Words[DEPTH / PER_WORD][TILE_VECTORS];

// Where a column's depths are neighbours, as in a linear layer's forward pass.
void pack_columns(const Term& term, const Value* from, int columns, int offset, Panel* to) {
    for (int column = 0; column < columns; column += LANES)
        for (int k = 0; k < term.depth; k += PER_VECTOR) {
            Words square[LANES];
            const int count = at_most(term.depth - k, PER_VECTOR);
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++) {
                const Value* own = from + (column + n) * term.column_step + k;
                square[n] = load_words(own, column + n < columns ? count : 0);
                __builtin_prefetch(own + LANES * term.column_step, 0, 2);
            }
            transpose(square);
#pragma GCC unroll 16
            for (int n = 0; n < LANES; n++)
                to[column / PANEL][offset + k / PER_WORD + n][column % PANEL / LANES] = square[n];
        }
}

// Where a depth's columns are neighbours, as in the backward pass.
void pack_rows(const Term& term, const Value* from, int columns, int offset, Panel* to) {
    constexpr int AHEAD = 16;
    const int64_t depth = term.depth, step = term.depth_step;
    for (int k = 0; k < depth; k += PER_WORD, from += PER_WORD * step)
        for (int column = 0; column < columns; column += LANES) {
            const int count = at_most(columns - column, LANES);
            __builtin_prefetch(from + (AHEAD + column / LANES % PER_WORD) * step + column, 0, 2);
            to[column / PANEL][offset + k / PER_WORD][column % PANEL / LANES] =
                words_of([&](int n) { return load(from + n * step + column, k + n < depth ? count : 0); });
        }
}

struct Tile {
    int64_t row, column;
    int rows, columns;
    // Where the sums wait between passes.
    Floats* kept;
    bool is_first, is_last;
};

template <int Vectors>
void multiply_tile(const Sum& sum, const Pass& pass, const Panel& panel, const Tile& tile) {
    constexpr int SUMS = TILE_ROWS * Vectors;
    Floats sums[SUMS];
#pragma GCC unroll 24
    for (int n = 0; n < SUMS; n++) sums[n] = tile.is_first ? all(0) : tile.kept[n];
    for (const auto& [term, offset, scale] : pass) {
        // Rows past the end repeat the last one.
        const Value* left[TILE_ROWS];
#pragma GCC unroll 6
        for (int m = 0; m < TILE_ROWS; m++)
            left[m] = term.left + (tile.row + std::min(m, tile.rows - 1)) * term.left_step;
        const Words(*right)[TILE_VECTORS] = panel + offset;
        for (int64_t k = 0; k + PER_WORD <= term.depth; k += PER_WORD, right++) {
#pragma GCC unroll 24
            for (int n = 0; n < SUMS; n++)
                sums[n] = add_product(sums[n], (const Word*)(left[n / Vectors] + k), (*right)[n % Vectors]);
        }
        if (term.depth % PER_WORD) {
#pragma GCC unroll 24
            for (int n = 0; n < SUMS; n++) {
                const Value last[PER_WORD] = {left[n / Vectors][term.depth - 1]};
                sums[n] = add_product(sums[n], (const Word*)last, (*right)[n % Vectors]);
            }
        }
        if (scale != 1) {
#pragma GCC unroll 24
            for (int n = 0; n < SUMS; n++) sums[n] *= scale;
        }
    }
    if (!tile.is_last) {
#pragma GCC unroll 24
        for (int n = 0; n < SUMS; n++) tile.kept[n] = sums[n];
        return;
    }
    Value* const output = sum.output + tile.row * sum.columns + tile.column;
    const float* const bias = sum.bias;
    const int64_t step = sum.columns, rows = tile.rows, column = tile.column;
    const int in_last_vector = tile.columns - (Vectors - 1) * LANES;
#pragma GCC unroll 24
    for (int n = 0; n < SUMS; n++) {
        const int at = n % Vectors * LANES, count = n % Vectors == Vectors - 1 ? in_last_vector : LANES;
        const Floats total = bias ? sums[n] + load(bias + column + at, count) : sums[n];
        if (n / Vectors < rows) store(output + n / Vectors * step + at, total, count);
    }
}

struct TaskBuffers {
    Panel panels[TASK_COLUMNS / PANEL];
    Floats kept[TASK_ROWS * TASK_COLUMNS / LANES];
};

void run_task(const Sum& sum, const std::vector<Pass>& passes, int64_t row, int rows, int64_t column, int columns) {
    static thread_local const std::unique_ptr<TaskBuffers> own(new TaskBuffers);
    constexpr decltype(&multiply_tile<1>) BY_VECTORS[] = {
        multiply_tile<1>, multiply_tile<2>, multiply_tile<std::min(3, TILE_VECTORS)>, multiply_tile<TILE_VECTORS>};
    TaskBuffers& scratch = *own;
    for (const Pass& pass : passes) {
        for (const auto& [term, offset, scale] : pass)
            (term.depth_step == 1 ? pack_columns : pack_rows)(term, term.right + column * term.column_step, columns,
                                                              offset, scratch.panels);
        Tile tile{0, 0, 0, 0, scratch.kept, &pass == &passes.front(), &pass == &passes.back()};
        for (int m = 0; m < rows; m += TILE_ROWS)
            for (int n = 0; n < columns; n += PANEL, tile.kept += TILE_ROWS * TILE_VECTORS) {
                tile.row = row + m, tile.rows = std::min(TILE_ROWS, rows - m);
                tile.column = column + n, tile.columns = std::min(PANEL, columns - n);
                BY_VECTORS[(tile.columns - 1) / LANES](sum, pass, scratch.panels[n / PANEL], tile);
            }
    }
}

}  // namespace

// No operand is empty. A sum's order does not depend on the tasks, so neither does the result.
EXPORTED(product)(const void* problem) {
    const Sum& sum = *(const Sum*)problem;
    const std::vector<Pass> passes = passes_of(sum);
    const int64_t threads =
        sum.rows * sum.columns * sum.terms[sum.term_count - 1].depth > WORTH_SHARING ? sum.threads : 1;
    const int64_t panels = units_in(sum.columns, PANEL), tiles = units_in(sum.rows, TILE_ROWS);
    const int64_t vectors = units_in(sum.columns, LANES);
    // Threads share out the columns first, since tasks that have the same columns each pack them.
    const int64_t across = std::min(panels, units_in(units_in(sum.columns, TASK_COLUMNS), threads) * threads);
    const int64_t down = std::min(tiles, std::max(units_in(sum.rows, TASK_ROWS), threads / across));
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t task = 0; task < across * down; task++) {
        auto row = [&](int64_t index) { return std::min(sum.rows, tiles * index / down * TILE_ROWS); };
        auto column = [&](int64_t index) { return std::min(sum.columns, vectors * index / across * LANES); };
        const int64_t m = task / across, n = task % across;
        run_task(sum, passes, row(m), row(m + 1) - row(m), column(n), column(n + 1) - column(n));
    }
}
