// The depthwise causal convolution. A thread slides along SPAN tokens of VEC channels.
// Its state is the last TAPS - 1 inputs, oldest first; positions say which of them a token may see.
// Constants: T, VEC, TAPS, SPAN, SILU.
#pragma once
#include "layers/filter.cuh"
#include "lib/positions.cuh"

constexpr int THREADS = 128, PAST = TAPS - 1;
static_assert(SPAN >= PAST, "only a row's first thread may read the initial state");

struct Stretch {
    int sequence, start, col;
    i64 first_token;  // of the sequence

    Stretch(int length, int width) {
        Cell cell = vector_of_thread<VEC>(width);
        int spans = ceil_div(length, SPAN);
        sequence = int(cell.row) / spans, start = int(cell.row) % spans * SPAN, col = cell.col;
        first_token = i64(sequence) * length;
    }

    // Input t of the sequence; negative ones come from its state, which may be null.
    void input(float (&out)[VEC], int t, Matrix<T> x, const float* state, int width) const {
        auto token = load<VEC>(x[first_token + t] + col, t >= 0);
        auto kept = load<VEC>(state + (t + PAST) * width + col, t < 0 && state);
        UNROLL for (int i = 0; i < VEC; i++) out[i] = t >= 0 ? token[i] : kept[i];
    }
};

// Reads a sequence COUNT tokens at a time, one group ahead of their use. Tokens from `limit` on read as zeros.
template <class E, int N, int COUNT> struct Reader {
    const E* next;
    i64 stride;
    int left;
    Packed<E, N> now[COUNT], coming[COUNT];

    Reader(const E* first, i64 stride, int limit) : next(first), stride(stride), left(limit) { request(); }

    void request() {
        UNROLL for (int j = 0; j < COUNT; j++, next += stride) coming[j] = load<N>(next, j < left);
        left -= COUNT;
    }

    void advance() {
        UNROLL for (int j = 0; j < COUNT; j++) now[j] = coming[j];
        request();
    }
};
