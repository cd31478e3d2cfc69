// The products of problem.cuh on the tensor cores of any GPU. stages.cuh says which thread owns what.
// Operands are of type In, with rows that start on 16 bytes. Bytes lie along K, and are moved two at a time as T.
// Further constants: TF32, and BITS, which counts the bits that a and b both have set.
#include "gemm/matmul/problem.cuh"
#include "gemm/stages.cuh"

template <class Byte> inline void multiply_bytes(i32 (&c)[32], const Left& a, Shared& b) {
    UNROLL for (int k = 0; k < 4; k++) {
        UNROLL for (int n = 0; n < 4; n++) {
            u32 right[4];
            load_matrices<false>(right, b.at(16 * n + lane_id() / 16 * 8 + lane_id() % 8, 16 * k + lane_id() / 8 % 2 * 8));
            mma_bytes<Byte, BITS>(c + 8 * n, a.words + 4 * k, right);
            mma_bytes<Byte, BITS>(c + 8 * n + 4, a.words + 4 * k, right + 2);
        }
    }
}

// One tile's sums.
template <class E, bool = is_whole<E>> struct Sums : Tile {
    void add(const Left& a, Shared& b) { multiply<B_K_IN_ROW, TF32>(*this, a, b); }
};

template <class E> struct Sums<E, true> {
    i32 values[32];

    void add(const Left& a, Shared& b) { multiply_bytes<E>(values, a, b); }
};

extern "C" __global__ void __launch_bounds__(THREADS)
matmul_tiled(const __grid_constant__ Table<Operands> operands, const __grid_constant__ Table<Problem> problems, Scales scales) {
    auto [index, slot, top, left] = patch_of_block<ROW_TILES * TILE, COL_TILES * TILE>(problems);
    const Problem& problem = problems[index];
    int k = ceil_div(problem.k, sizeof(T) / sizeof(In));
    wait_for_inputs();

    Sums<In> sums[COL_TILES] = {};
    walk(operands[index].a[slot], operands[index].b[slot], top, left, problem.m, problem.n, k, 0, ceil_div(k, TILE),
         [&](int j, const Left& rows, Shared& cols) { sums[j].add(rows, cols); });

    UNROLL for (int j = 0; j < COL_TILES; j++) {
        Epilogue<Fragments> epilogue{problem, slot, top + 16 * warp_id() + lane_id() / 4, left + j * TILE + lane_id() % 4 * 2};
        Real z[32];
        epilogue.finish(z, sums[j].values, scales);
        epilogue.write(z);
    }
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
