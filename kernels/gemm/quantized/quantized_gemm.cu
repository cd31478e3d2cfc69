// out = x w^T (+ bias) for any number of tokens. A block takes PANELS panels and TOKENS tokens, a multiple of 8,
// with STAGES groups in shared memory. Constants: those, the ones of record.cuh, and Out.
// Given `expert_of_tile`, w has n rows for each expert, and each tile of TOKENS rows takes its expert's.
#include "gemm/quantized/record.cuh"

constexpr int THREADS = 128, TOKEN_WARPS = smaller(4 / PANELS, TOKENS / 8);
constexpr int OCTETS = TOKENS / 8 / TOKEN_WARPS;
constexpr int STRIDE = GROUP + 8;  // padded, so that eight tokens fall in different banks

struct Stage {
    Record w[PANELS];
    T x[TOKENS][STRIDE];
};

extern "C" __global__ void __launch_bounds__(THREADS)
quantized_gemm(Matrix<Out> out, Matrix<T> x, Vector<Record> w, Vector<float> bias, Vector<int> expert_of_tile, int m, int n,
               int groups, int across) {
    auto& stages = shared_memory<Stage[STAGES]>();
    int first_token = blockIdx.x / across * TOKENS, first_row = 0;  // of w, which may lie within a panel
    if (expert_of_tile) {
        wait_for_inputs();
        first_row = expert_of_tile[blockIdx.x / across] * n;
        if (first_row < 0) return;
    }
    int first_panel = first_row / PANEL + blockIdx.x % across * PANELS, panels = ceil_div(first_row + n, PANEL);
    int panel = warp_id() % PANELS, token = warp_id() / PANELS * OCTETS * 8;

    // Beyond the last panel or token it is read again, and those sums are dropped.
    auto fetch_w = [&](int group) {
        const Record& from = w[i64(smaller(first_panel + panel, panels - 1)) * groups + group];
        if (warp_id() < PANELS) fetch<32>(stages[group % STAGES].w[panel], from);
    };
    auto fetch_x = [&](int group) {
        constexpr int VECTOR = 16 / sizeof(T), ACROSS = GROUP / VECTOR;
        UNROLL for (int top = 0; top < TOKENS; top += THREADS / ACROSS) {
            int line = top + threadIdx.x / ACROSS, col = threadIdx.x % ACROSS * VECTOR;
            const T* from = x[smaller(first_token + line, m - 1)] + group * GROUP + col;
            if (line < TOKENS) copy_async(stages[group % STAGES].x[line] + col, from);
        }
    };
    for (int group = 0; group < smaller(groups, STAGES - 1); group++) fetch_w(group);
    if (!expert_of_tile) wait_for_inputs();
    for (int group = 0; group < STAGES - 1; group++) {
        if (group < groups) fetch_x(group);
        commit_copies();
    }

    float sums[OCTETS][8] = {};
    NO_UNROLL for (int group = 0; group < groups; group++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        if (int ahead = group + STAGES - 1; ahead < groups) fetch_w(ahead), fetch_x(ahead);
        commit_copies();
        if (token >= TOKENS) continue;
        Stage& stage = stages[group % STAGES];
        float shares[OCTETS][8];
        multiply(shares, stage.w[panel], stage.x[token], STRIDE);
        UNROLL for (int i = 0; i < 8 * OCTETS; i++) sums[i / 8][i % 8] += shares[i / 8][i % 8];
    }
    if (token >= TOKENS) return;

    UNROLL for (int i = 0; i < 8 * OCTETS; i++) {
        int row = first_token + token + i / 8 * 8 + lane_id() % 4 * 2 + i % 2;
        int col = (first_panel + panel) * PANEL + lane_id() / 4 + i % 8 / 2 * 8 - first_row;
        float sum = sums[i / 8][i % 8];
        if (row < m && col >= 0 && col < n) out[row][col] = narrow<Out>(bias ? sum + bias[col] : sum);
    }
}

LAUNCH(THREADS, STAGES * sizeof(Stage))
