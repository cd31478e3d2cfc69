// Rotary embedding, in place: channels i and i + PAIRS of each head turn by direction * position * rates[i].
// Rates count in 2^-64 turns, so whole turns overflow away and an angle is as exact at any position.
// A thread takes VEC pairs of SHARE heads. Constants: T, VEC, HEADS, HEAD_DIM, PAIRS, SHARE.
#include "lib/common.cuh"

constexpr int THREADS = 256, PACKS = ceil_div(HEADS, SHARE);
constexpr float RADIANS = 6.283185307179586f * 0x1p-32f;  // in 2^-32 turns

extern "C" __global__ void __launch_bounds__(THREADS, 3)
rotate(Matrix<T> x, Vector<u64> rates, Matrix<int> positions, int tokens, int length, int direction) {
    auto [token, col] = vector_of_thread<VEC>(PACKS * PAIRS);
    int first = col / PAIRS * SHARE, pair = col % PAIRS;
    u64 rate[VEC];
    UNROLL for (int i = 0; i < VEC; i++) rate[i] = rates[pair + i];
    wait_for_inputs();
    if (token >= tokens) return;

    T* heads = x[token] + first * HEAD_DIM + pair;
    Packed<T, VEC> a[SHARE], b[SHARE];
    UNROLL for (int h = 0; h < SHARE; h++) {
        a[h] = load<VEC>(heads + h * HEAD_DIM, first + h < HEADS);
        b[h] = load<VEC>(heads + h * HEAD_DIM + PAIRS, first + h < HEADS);
    }
    u64 steps = i64(positions[int(token) / length][int(token) % length]) * direction;
    float cosines[VEC], sines[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        float angle = int(steps * rate[i] >> 32) * RADIANS;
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
