// Rotary embedding, in place: channels i and i + PAIRS of each head turn by direction * position * ratio^i radians.
// A thread takes VEC pairs of SHARE heads. Constants: T, VEC, HEADS, HEAD_DIM, PAIRS, SHARE.
#include "lib/common.cuh"

constexpr int THREADS = 256, PACKS = ceil_div(HEADS, SHARE);
constexpr double TURN = 6.283185307179586;

inline double power(double base, int exponent) {
    double result = 1.0;
    for (; exponent > 0; exponent /= 2, base *= base)
        if (exponent % 2) result *= base;
    return result;
}

// The ratio comes as the sum of two floats. Whole turns are dropped in f64, as an f32 angle is coarse at a large position.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
rotate(Matrix<T> x, Matrix<int> positions, int tokens, int length, float ratio_high, float ratio_low, int direction) {
    auto [token, col] = vector_of_thread<VEC>(PACKS * PAIRS);
    int first = col / PAIRS * SHARE, pair = col % PAIRS;
    double ratio = double(ratio_high) + double(ratio_low), rate = power(ratio, pair) * (direction / TURN);
    wait_for_inputs();
    if (token >= tokens) return;

    T* heads = x[token] + first * HEAD_DIM + pair;
    Packed<T, VEC> a[SHARE], b[SHARE];
    UNROLL for (int h = 0; h < SHARE; h++) {
        a[h] = load<VEC>(heads + h * HEAD_DIM, first + h < HEADS);
        b[h] = load<VEC>(heads + h * HEAD_DIM + PAIRS, first + h < HEADS);
    }
    double turns = positions[int(token) / length][int(token) % length] * rate;
    float cosines[VEC], sines[VEC];
    UNROLL for (int i = 0; i < VEC; i++, turns *= ratio) {
        float angle = float((turns - double(i64(turns))) * TURN);
        cosines[i] = cosf(angle), sines[i] = sinf(angle);
    }
    UNROLL for (int h = 0; h < SHARE; h++) {
        float low[VEC], high[VEC];
        UNROLL for (int i = 0; i < VEC; i++) {
            low[i] = fmaf(a[h][i], cosines[i], -b[h][i] * sines[i]);
            high[i] = fmaf(a[h][i], sines[i], b[h][i] * cosines[i]);
        }
        if (first + h < HEADS) store(heads + h * HEAD_DIM, low), store(heads + h * HEAD_DIM + PAIRS, high);
    }
}

LAUNCH(THREADS, 0)
