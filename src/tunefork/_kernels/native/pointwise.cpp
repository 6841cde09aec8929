// RMSNorm, the gated activations, the rotary embedding and the head's softmax. Each works in fp32, a row at a time.
#include "operands.h"

// A matrix in bf16 or fp32, whose rows are `step` values apart. `pointwise.py` has the same fields.
struct Matrix {
    char* start;
    int64_t rows, size, step, is_bf16;

    Floats get(int64_t row, int64_t column, int count) const {
        const int64_t at = row * step + column;
        return is_bf16 ? load((Bf16*)start + at, count) : load((float*)start + at, count);
    }

    void set(int64_t row, int64_t column, int count, Floats values) const {
        const int64_t at = row * step + column;
        is_bf16 ? store((Bf16*)start + at, values, count) : store((float*)start + at, values, count);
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
    for (; column + LANES <= size; column += LANES) work(column, LANES);
    if (column < size) work(column, size - column);
}

inline float inverse_rms(const Matrix& x, int64_t row, float epsilon) {
    Floats sum = all(0);
    for_each_vector(x.size, [&](int64_t at, int count) { sum += x.get(row, at, count) * x.get(row, at, count); });
    return 1 / std::sqrt(sum_of(sum) / x.size + epsilon);
}

inline float largest_of(Floats values) {
    float largest = values[0];
    for (int lane = 1; lane < LANES; lane++) largest = std::max<float>(largest, values[lane]);
    return largest;
}

// Both activations are x times the sigmoid of (linear * x + cubic * x ** 3).
inline Floats sigmoid(Floats x, float linear, float cubic) {
    return 1 / (1 + exp2(smaller_of(all(120), x * (x * x * cubic + linear) * -LOG2_E)));
}

}  // namespace

extern "C" {

void norm_forward(int64_t threads, Matrix x, Matrix weight, Matrix output, double epsilon) {
    for_each_row(x, threads, [=](int64_t row) {
        const float inverse = inverse_rms(x, row, epsilon);
        for_each_vector(x.size, [&](int64_t at, int count) {
            output.set(row, at, count, x.get(row, at, count) * inverse * weight.get(0, at, count));
        });
    });
}

void norm_backward(int64_t threads, Matrix grad, Matrix x, Matrix weight, Matrix x_grad, double epsilon) {
    for_each_row(x, threads, [=](int64_t row) {
        const float inverse = inverse_rms(x, row, epsilon);
        auto unit_grad = [&](int64_t at, int count) { return grad.get(row, at, count) * weight.get(0, at, count); };
        Floats sum = all(0);
        for_each_vector(x.size, [&](int64_t at, int count) { sum += unit_grad(at, count) * x.get(row, at, count); });
        const float along = sum_of(sum) / x.size * inverse * inverse;
        for_each_vector(x.size, [&](int64_t at, int count) {
            x_grad.set(row, at, count, (unit_grad(at, count) - x.get(row, at, count) * along) * inverse);
        });
    });
}

void gate_forward(int64_t threads, Matrix up, Matrix gate, Matrix output, double linear, double cubic) {
    for_each_row(up, threads, [=](int64_t row) {
        for_each_vector(up.size, [&](int64_t at, int count) {
            const Floats x = gate.get(row, at, count);
            output.set(row, at, count, x * sigmoid(x, linear, cubic) * up.get(row, at, count));
        });
    });
}

// `grad` becomes the gradient of `up`.
void gate_backward(int64_t threads, Matrix grad, Matrix up, Matrix gate, Matrix gate_grad, Matrix output, double linear,
                   double cubic) {
    for_each_row(up, threads, [=](int64_t row) {
        for_each_vector(up.size, [&](int64_t at, int count) {
            const Floats x = gate.get(row, at, count), factor = up.get(row, at, count),
                         incoming = grad.get(row, at, count);
            const Floats share = sigmoid(x, linear, cubic);
            const Floats slope = share + x * share * (1 - share) * (x * x * float(3 * cubic) + float(linear));
            gate_grad.set(row, at, count, incoming * factor * slope);
            grad.set(row, at, count, incoming * x * share);
            output.set(row, at, count, x * share * factor);
        });
    });
}

// A row of `x` holds all of a token's heads.
void rotate(int64_t threads, Matrix x, Matrix cos, Matrix sin, Matrix output) {
    const int64_t half = cos.size / 2;
    for_each_row(x, threads, [=](int64_t row) {
        for (int64_t head = 0; head < x.size; head += cos.size)
            for_each_vector(half, [&](int64_t at, int count) {
                const Floats first = x.get(row, head + at, count), second = x.get(row, head + half + at, count);
                output.set(row, head + at, count, first * cos.get(row, at, count) + second * sin.get(row, at, count));
                output.set(row, head + half + at, count,
                           second * cos.get(row, half + at, count) + first * sin.get(row, half + at, count));
            });
    });
}

// With `factors`, each row of `raw` becomes its softmax less the target's one-hot, times the row's factor.
void softmax(int64_t threads, Matrix raw, const int64_t* targets, float* logprobs, const float* factors, double scale) {
    const float base_2 = scale * LOG2_E;
    for_each_row(raw, threads, [=](int64_t row) {
        Floats top = all(-INFINITY), sum = all(0);
        for_each_vector(raw.size, [&](int64_t at, int count) {
            top = lane_numbers() < count ? larger_of(top, raw.get(row, at, count)) : top;
        });
        const float highest = largest_of(top);
        auto weight = [&](int64_t at, int count) { return exp2((raw.get(row, at, count) - highest) * base_2); };
        for_each_vector(raw.size,
                        [&](int64_t at, int count) { sum += lane_numbers() < count ? weight(at, count) : all(0); });
        const float total = sum_of(sum);
        logprobs[row] = (raw.get(row, targets[row], 1)[0] - highest) * scale - std::log(total);
        if (!factors) return;
        const float factor = factors[row] / total;
        for_each_vector(raw.size, [&](int64_t at, int count) { raw.set(row, at, count, weight(at, count) * factor); });
        raw.set(row, targets[row], 1, all(std::expm1(logprobs[row]) * factors[row]));
    });
}
}
