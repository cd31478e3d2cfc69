// out = a b (+ bias) (+ out) in exact f32, for large matrices whose rows are whole, aligned quads.
// Constants and slices as in gemm_tiled.cu, and the same bits: one fused multiply-add at a time, K ascending.
// A block makes 128 x 128 outputs and a thread 8 x 8 of them, as four squares of 4 x 4.
#include "lib/common.cuh"

constexpr int THREADS = 256, SIDE = 128, DEPTH = 16, QUADS = SIDE * DEPTH / 4 / THREADS;

using Quad = Packed<float, 4>;
using Panel = float[DEPTH][SIDE + 4];  // padded, to spread a transposing store over the banks

// An operand's next panel, on its way through registers.
template <bool K_IN_ROW> struct Feeder {
    const float* next;
    i64 half_step;     // from one of a thread's two quads to the other, 8 further along K
    int outer, inner;  // of its first quad, in the panel
    bool inside;
    Quad quads[QUADS];

    Feeder(Matrix<float> from, int first, int size, int first_k) {
        outer = K_IN_ROW ? threadIdx.x / 2 : lane_id() * 4, inner = K_IN_ROW ? threadIdx.x % 2 * 4 : warp_id();
        next = K_IN_ROW ? from[first + outer] + first_k + inner : from[first_k + inner] + first + outer;
        half_step = K_IN_ROW ? 8 : 8 * from.stride, inside = first + outer < size;
    }

    void fetch(int k_left) {
        UNROLL for (int i = 0; i < QUADS; i++, next += half_step) quads[i] = load<4>(next, inside && 8 * i < k_left - inner);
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

extern "C" __global__ void __launch_bounds__(THREADS, 2)
gemm_f32(Matrix<float> out, Matrix<float> a, Matrix<float> b, Vector<float> bias, int m, int n, int k, int slice_k,
         int slice_rows) {
    wait_for_inputs();
    auto& panels = shared_memory<Panel[2][2]>();
    int across = ceil_div(n, SIDE), down = ceil_div(m, SIDE), slice = blockIdx.x / across / down;
    int left = blockIdx.x % across * SIDE, top = blockIdx.x / across % down * SIDE;
    int row = warp_id() / 2 * 32 + lane_id() / 8 * 4, col = warp_id() % 2 * 64 + lane_id() % 8 * 4;
    int k_left = smaller(slice_k, k - slice * slice_k);
    Feeder<A_K_IN_ROW> from_a(a, top, m, slice * slice_k);
    Feeder<B_K_IN_ROW> from_b(b, left, n, slice * slice_k);

    float sums[8][8] = {};
    from_a.fetch(k_left), from_b.fetch(k_left);
    NO_UNROLL for (int turn = 0; k_left > 0; turn ^= 1) {
        auto &rows = panels[turn][0], &cols = panels[turn][1];
        from_a.deliver(rows), from_b.deliver(cols);
        __syncthreads();
        k_left -= DEPTH;
        from_a.fetch(k_left), from_b.fetch(k_left);
        UNROLL for (int inner = 0; inner < DEPTH; inner++) {
            Quad x[2] = {load<4>(rows[inner] + row), load<4>(rows[inner] + row + 16)};
            Quad y[2] = {load<4>(cols[inner] + col), load<4>(cols[inner] + col + 32)};
            UNROLL for (int i = 0; i < 8; i++)
                UNROLL for (int j = 0; j < 8; j++) sums[i][j] = fmaf(x[i / 4][i % 4], y[j / 4][j % 4], sums[i][j]);
        }
    }

    UNROLL for (int square = 0; square < 16; square++) {
        int i = square / 2, half = square % 2, out_row = top + row + i / 4 * 16 + i % 4, out_col = left + col + 32 * half;
        if (out_row >= m || out_col >= n) continue;
        float *target = out[slice * slice_rows + out_row] + out_col, result[4];
        Quad shift = load<4>(bias + out_col, bool(bias)), before = load<4>(target, ACCUMULATE);
        UNROLL for (int j = 0; j < 4; j++) result[j] = sums[i][4 * half + j] + shift[j] + before[j];
        store(target, result);
    }
}

LAUNCH(THREADS, sizeof(Panel[2][2]))
