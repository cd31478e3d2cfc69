// The products of problem.cuh in f32 or f64, rounding no input. panels.cuh says which thread owns what.
#include "gemm/panels.cuh"
#include "gemm/matmul/problem.cuh"

// The pairs of one row of a thread's squares.
struct Line {
    static constexpr int row(int) { return 0; }
    static constexpr int col(int pair) { return pair / 2 * 32 + pair % 2 * 2; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 8 / sizeof(T))
matmul_exact(const __grid_constant__ Table<Operands> operands, const __grid_constant__ Table<Problem> problems, Scales scales) {
    __shared__ Patch kept;  // since the main loop needs every register; its barriers order this
    Patch at = patch_of_block<SIDE, SIDE>(problems);
    if (threadIdx.x == 0) kept = at;
    wait_for_inputs();

    T sums[8][8] = {};
    const auto& [a, b] = operands[at.index];
    const Problem& given = problems[at.index];
    multiply(sums, a[at.slot], b[at.slot], at.top, at.left, given.m, given.n, 0, given.k);

    int row = kept.top + square_row(warp_id(), lane_id()), col = kept.left + square_col(warp_id(), lane_id());
    UNROLL for (int i = 0; i < 8; i++) {
        Epilogue<Line> epilogue{problems[kept.index], kept.slot, row + i / 4 * 16 + i % 4, col};
        Real z[8];
        epilogue.finish(z, sums[i], scales);
        epilogue.write(z);
    }
}

LAUNCH(THREADS, sizeof(Panel[2][2]))
