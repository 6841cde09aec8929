// RMSNorm, the gated activations, the rotary embedding and the head's softmax. Each works in fp32, a row at a time.
#include "vectors.h"

// A matrix in bf16 or fp32, whose rows are `step` values apart. `pointwise.py` has the same fields.
struct Matrix {
    char* start;
    int64_t rows, size, step, is_bf16;

    Floats get(int64_t row, int64_t column, __mmask16 mask) const {
        const int64_t at = row * step + column;
        return is_bf16 ? widen(_mm256_maskz_loadu_epi16(mask, start + 2 * at))
                       : _mm512_maskz_loadu_ps(mask, start + 4 * at);
    }

    void set(int64_t row, int64_t column, __mmask16 mask, Floats values) const {
        const int64_t at = row * step + column;
        if (is_bf16)
            _mm256_mask_storeu_epi16(start + 2 * at, mask, (__m256i)_mm512_cvtneps_pbh(values));
        else
            _mm512_mask_storeu_ps(start + 4 * at, mask, values);
    }
};

namespace {

// For fewer values, waking the other threads takes longer than the work.
constexpr int64_t WORTH_SHARING = 1 << 15;

template <typename Work>
inline void for_each_row(const Matrix& x, int64_t threads, Work work) {
#pragma omp parallel for num_threads(threads) if (x.rows * x.size > WORTH_SHARING) firstprivate(work)
    for (int64_t row = 0; row < x.rows; row++) work(row);
}

template <typename Work>
inline void for_each_vector(int64_t size, Work work) {
    int64_t column = 0;
    for (; column + LANES <= size; column += LANES) work(column, __mmask16(0xFFFF));
    if (column < size) work(column, __mmask16((1 << (size - column)) - 1));
}

inline float inverse_rms(const Matrix& x, int64_t row, float epsilon) {
    Floats sum = all(0);
    for_each_vector(x.size, [&](int64_t at, __mmask16 mask) { sum += x.get(row, at, mask) * x.get(row, at, mask); });
    return 1 / std::sqrt(_mm512_reduce_add_ps(sum) / x.size + epsilon);
}

// Both activations are x times the sigmoid of (linear * x + cubic * x ** 3).
inline Floats sigmoid(Floats x, float linear, float cubic) {
    return 1 / (1 + exp2(_mm512_min_ps(all(120), x * (x * x * cubic + linear) * -LOG2_E)));
}

}  // namespace

extern "C" {

void norm_forward(int64_t threads, Matrix x, Matrix weight, Matrix output, double epsilon) {
    for_each_row(x, threads, [=](int64_t row) {
        const float inverse = inverse_rms(x, row, epsilon);
        for_each_vector(x.size, [&](int64_t at, __mmask16 mask) {
            output.set(row, at, mask, x.get(row, at, mask) * inverse * weight.get(0, at, mask));
        });
    });
}

void norm_backward(int64_t threads, Matrix grad, Matrix x, Matrix weight, Matrix x_grad, double epsilon) {
    for_each_row(x, threads, [=](int64_t row) {
        const float inverse = inverse_rms(x, row, epsilon);
        auto unit_grad = [&](int64_t at, __mmask16 mask) { return grad.get(row, at, mask) * weight.get(0, at, mask); };
        Floats sum = all(0);
        for_each_vector(x.size, [&](int64_t at, __mmask16 mask) { sum += unit_grad(at, mask) * x.get(row, at, mask); });
        const float along = _mm512_reduce_add_ps(sum) / x.size * inverse * inverse;
        for_each_vector(x.size, [&](int64_t at, __mmask16 mask) {
            x_grad.set(row, at, mask, (unit_grad(at, mask) - x.get(row, at, mask) * along) * inverse);
        });
    });
}

void gate_forward(int64_t threads, Matrix up, Matrix gate, Matrix output, double linear, double cubic) {
    for_each_row(up, threads, [=](int64_t row) {
        for_each_vector(up.size, [&](int64_t at, __mmask16 mask) {
            const Floats x = gate.get(row, at, mask);
            output.set(row, at, mask, x * sigmoid(x, linear, cubic) * up.get(row, at, mask));
        });
    });
}

// `grad` becomes the gradient of `up`.
void gate_backward(int64_t threads, Matrix grad, Matrix up, Matrix gate, Matrix gate_grad, Matrix output, double linear,
                   double cubic) {
    for_each_row(up, threads, [=](int64_t row) {
        for_each_vector(up.size, [&](int64_t at, __mmask16 mask) {
            const Floats x = gate.get(row, at, mask), factor = up.get(row, at, mask),
                         incoming = grad.get(row, at, mask);
            const Floats share = sigmoid(x, linear, cubic);
            const Floats slope = share + x * share * (1 - share) * (x * x * float(3 * cubic) + float(linear));
            gate_grad.set(row, at, mask, incoming * factor * slope);
            grad.set(row, at, mask, incoming * x * share);
            output.set(row, at, mask, x * share * factor);
        });
    });
}

// A row of `x` holds all of a token's heads.
void rotate(int64_t threads, Matrix x, Matrix cos, Matrix sin, Matrix output) {
    const int64_t half = cos.size / 2;
    for_each_row(x, threads, [=](int64_t row) {
        for (int64_t head = 0; head < x.size; head += cos.size)
            for_each_vector(half, [&](int64_t at, __mmask16 mask) {
                const Floats first = x.get(row, head + at, mask), second = x.get(row, head + half + at, mask);
                output.set(row, head + at, mask, first * cos.get(row, at, mask) + second * sin.get(row, at, mask));
                output.set(row, head + half + at, mask,
                           second * cos.get(row, half + at, mask) + first * sin.get(row, half + at, mask));
            });
    });
}

// With `factors`, each row of `raw` becomes its softmax less the target's one-hot, times the row's factor.
void softmax(int64_t threads, Matrix raw, const int64_t* targets, float* logprobs, const float* factors, double scale) {
    const float base_2 = scale * LOG2_E;
    for_each_row(raw, threads, [=](int64_t row) {
        Floats top = all(-INFINITY), sum = all(0);
        for_each_vector(raw.size, [&](int64_t at, __mmask16 mask) {
            top = _mm512_mask_max_ps(top, mask, top, raw.get(row, at, mask));
        });
        const float highest = _mm512_reduce_max_ps(top);
        auto weight = [&](int64_t at, __mmask16 mask) { return exp2((raw.get(row, at, mask) - highest) * base_2); };
        for_each_vector(
            raw.size, [&](int64_t at, __mmask16 mask) { sum = _mm512_mask_add_ps(sum, mask, sum, weight(at, mask)); });
        const float total = _mm512_reduce_add_ps(sum);
        logprobs[row] = (raw.get(row, targets[row], 1)[0] - highest) * scale - std::log(total);
        if (!factors) return;
        const float factor = factors[row] / total;
        for_each_vector(raw.size,
                        [&](int64_t at, __mmask16 mask) { raw.set(row, at, mask, weight(at, mask) * factor); });
        raw.set(row, targets[row], 1, all(std::expm1(logprobs[row]) * factors[row]));
    });
}
}
