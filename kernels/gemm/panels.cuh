// Products in f32 or f64 without the tensor cores: one fused multiply-add at a time, K ascending.
// Needs T, A_K_IN_ROW and B_K_IN_ROW, and operands whose rows are whole, aligned quads.
// A block makes 128 x 128 outputs and a thread 8 x 8 of them, as four squares of 4 x 4.
#pragma once
#include "lib/common.cuh"
#include "lib/doubles.cuh"

constexpr int THREADS = 256, SIDE = 128, DEPTH = 16, QUADS = SIDE * DEPTH / 4 / THREADS;

struct alignas(16) Quad {
    T items[4];

    T operator[](int i) const { return items[i]; }
};

inline Quad quad_at(const T* from, bool valid = true) {
    Quad quad = {};
    if (valid) quad = *reinterpret_cast<const Quad*>(from);
    return quad;
}

using Panel = T[DEPTH][SIDE + 4];  // padded, to spread a transposing store over the banks

// An operand's next panel, on its way through registers.
template <bool K_IN_ROW> struct Feeder {
    const T* next;
    i64 half_step;     // from one of a thread's two quads to the other, 8 further along K
    int outer, inner;  // of its first quad, in the panel
    bool inside;
    Quad quads[QUADS];

    Feeder(Matrix<T> from, int first, int size, int first_k) {
        outer = K_IN_ROW ? threadIdx.x / 2 : lane_id() * 4, inner = K_IN_ROW ? threadIdx.x % 2 * 4 : warp_id();
        next = K_IN_ROW ? from[first + outer] + first_k + inner : from[first_k + inner] + first + outer;
        half_step = K_IN_ROW ? 8 : 8 * from.stride, inside = first + outer < size;
    }

    void fetch(int k_left) {
        UNROLL for (int i = 0; i < QUADS; i++, next += half_step) quads[i] = quad_at(next, inside && 8 * i < k_left - inner);
    }

    void deliver(Panel& to) const {
        UNROLL for (int i = 0; i < QUADS; i++) {
            if constexpr (K_IN_ROW) {
                UNROLL for (int j = 0; j < 4; j++) to[inner + 8 * i + j][outer] = quads[i][j];
            } else {
                *reinterpret_cast<Quad*>(&to[inner + 8 * i][outer]) = quads[i];
            }
        }
    }
};

// Where a thread's first square lies in the block. The others are 16 rows down and 32 columns across.
constexpr int square_row(int warp, int lane) { return warp / 2 * 32 + lane / 8 * 4; }
constexpr int square_col(int warp, int lane) { return warp % 2 * 64 + lane % 8 * 4; }

// Adds k_left terms, from first_k on, to the block's sums.
inline void multiply(T (&sums)[8][8], Matrix<T> a, Matrix<T> b, int top, int left, int m, int n, int first_k, int k_left) {
    auto& panels = shared_memory<Panel[2][2]>();
    int row = square_row(warp_id(), lane_id()), col = square_col(warp_id(), lane_id());
    Feeder<A_K_IN_ROW> from_a(a, top, m, first_k);
    Feeder<B_K_IN_ROW> from_b(b, left, n, first_k);

    from_a.fetch(k_left), from_b.fetch(k_left);
    NO_UNROLL for (int turn = 0; k_left > 0; turn ^= 1) {
        auto &rows = panels[turn][0], &cols = panels[turn][1];
        from_a.deliver(rows), from_b.deliver(cols);
        __syncthreads();
        k_left -= DEPTH;
        from_a.fetch(k_left), from_b.fetch(k_left);
        UNROLL for (int inner = 0; inner < DEPTH; inner++) {
            Quad x[2] = {quad_at(rows[inner] + row), quad_at(rows[inner] + row + 16)};
            Quad y[2] = {quad_at(cols[inner] + col), quad_at(cols[inner] + col + 32)};
            UNROLL for (int i = 0; i < 8; i++)
                UNROLL for (int j = 0; j < 8; j++) sums[i][j] = fused(x[i / 4][i % 4], y[j / 4][j % 4], sums[i][j]);
        }
    }
}
