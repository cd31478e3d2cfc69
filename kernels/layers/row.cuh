// A row of WIDTH values spread over a block, VEC neighbours at a time. The block's shape depends
// on WIDTH and VEC alone, so a row's sums never depend on the batch.
#pragma once
#include "lib/common.cuh"

constexpr int PIECES = ceil_div(WIDTH / VEC, 512);
constexpr int THREADS = 32 * ceil_div(WIDTH / VEC, 32 * PIECES);

template <class Visit> inline void each(Visit visit) {
    UNROLL for (int i = 0; i < PIECES * VEC; i++) visit(i);
}

// A thread's part of the row. Places beyond the row's end load as zero and are never stored.
struct Row {
    float values[PIECES * VEC] = {};

    static int column(int piece) { return (piece * THREADS + threadIdx.x) * VEC; }
    static bool inside(int i) { return WIDTH == PIECES * THREADS * VEC || column(i / VEC) < WIDTH; }

    float& operator[](int i) { return values[i]; }

    template <class E> static Row from(const E* row, bool present = true) {
        Row out;
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            auto packed = load<VEC>(row + column(piece), present && inside(piece * VEC));
            UNROLL for (int i = 0; i < VEC; i++) out[piece * VEC + i] = packed[i];
        }
        return out;
    }

    template <class E> void to(E* row) const {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            float part[VEC];
            UNROLL for (int i = 0; i < VEC; i++) part[i] = values[piece * VEC + i];
            if (inside(piece * VEC)) store(row + column(piece), part);
        }
    }
};

inline float mean_product(Row& a, Row& b) {
    float sum = 0.f;
    each([&](int i) { sum = fmaf(a[i], b[i], sum); });
    return block_sum<THREADS>(sum) * (1.f / WIDTH);
}

inline void center(Row& x) {
    float sum = 0.f;
    each([&](int i) { sum += x[i]; });
    float mean = block_sum<THREADS>(sum) * (1.f / WIDTH);
    each([&](int i) { x[i] = Row::inside(i) ? x[i] - mean : 0.f; });
}

// Divides x by its root mean square, and returns the factor.
inline float normalize(Row& x, float eps) {
    float scale = rsqrtf(mean_product(x, x) + eps);
    each([&](int i) { x[i] *= scale; });
    return scale;
}

// Turns the gradient of normalize's result `unit` into that of its input.
inline void normalize_backward(Row& d, Row& unit, float scale) {
    float along = mean_product(d, unit);
    each([&](int i) { d[i] = fmaf(-along, unit[i], d[i]) * scale; });
}
