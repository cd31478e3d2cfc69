// A row of WIDTH values spread over a block of THREADS, VEC neighbours at a time. The order of a row's sums
// depends on WIDTH and VEC alone: never on the batch, nor on THREADS.
#pragma once
#include "lib/common.cuh"

constexpr int PIECES = ceil_div(WIDTH / VEC, THREADS);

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

    // Starts a row on its way to L2.
    template <class E> static void expect(const E* row) {
        UNROLL for (int piece = 0; piece < PIECES; piece++)
            if (inside(piece * VEC)) prefetch(row + column(piece));
    }

    template <class E> void to(E* row) const {
        to_each([&](int col) { return row + col; });
    }

    template <class Place> void to_each(Place place_of_column) const {
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            float part[VEC];
            UNROLL for (int i = 0; i < VEC; i++) part[i] = values[piece * VEC + i];
            if (inside(piece * VEC)) store(place_of_column(column(piece)), part);
        }
    }
};

// The mean of a * b: a chain for each vector, a tree over each 32 vectors, and a chain over those.
inline float mean_product(Row& a, Row& b) {
    __shared__ float of_warp[PIECES * THREADS / 32];
    float sums[PIECES] = {}, total = 0.f;
    each([&](int i) { sums[i / VEC] = fmaf(a[i], b[i], sums[i / VEC]); });
    UNROLL for (int piece = 0; piece < PIECES; piece++) sums[piece] = warp_sum(sums[piece]);
    __syncthreads();  // the previous call's readers are done
    UNROLL for (int piece = 0; piece < PIECES; piece++)
        if (lane_id() == 0) of_warp[piece * THREADS / 32 + warp_id()] = sums[piece];
    __syncthreads();
    UNROLL for (int warp = 0; warp < ceil_div(WIDTH / VEC, 32); warp++) total += of_warp[warp];
    return total * (1.f / WIDTH);
}

inline void center(Row& x) {
    Row ones;
    each([&](int i) { ones[i] = 1.f; });
    float mean = mean_product(x, ones);
    each([&](int i) { x[i] = Row::inside(i) ? x[i] - mean : 0.f; });
}

// A norm's result, and what its gradient needs. Both passes make it, and so does gemv_fusion.cuh.
struct Norm {
    Row unit;     // the input over its root mean square
    float scale;  // what it was multiplied by
    Row result;

    Norm(Row x, float eps) : scale(rsqrtf(mean_product(x, x) + eps)) {
        each([&](int i) { unit[i] = x[i] * scale; });
    }

    // Turns the gradient of `unit` into that of the input.
    void backward(Row& d) {
        float along = mean_product(d, unit);
        each([&](int i) { d[i] = fmaf(-along, unit[i], d[i]) * scale; });
    }
};

template <bool CENTERED> inline Norm layer_norm(Row x, Row& gain, Row& shift, float eps) {
    if constexpr (CENTERED) center(x);
    Norm norm(x, eps);
    each([&](int i) { norm.result[i] = fmaf(norm.unit[i], gain[i], shift[i]); });
    return norm;
}

template <bool GATED_FIRST> inline Norm gated_rms_norm(Row x, Row& gate, Row& gain, float eps) {
    if constexpr (GATED_FIRST) each([&](int i) { x[i] *= silu(gate[i]); });
    Norm norm(x, eps);
    each([&](int i) { norm.result[i] = norm.unit[i] * (GATED_FIRST ? gain[i] : gain[i] * silu(gate[i])); });
    return norm;
}
