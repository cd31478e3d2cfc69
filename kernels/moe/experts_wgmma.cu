// The experts' three GEMMs on Hopper, in the frame of gemm/ring.cuh. A tile of rows has one expert: see sort_choices.cu.
//
//   A_K_IN_ROW    out = a w_e^T or a w_e, for each tile of rows. Each expert has `part` rows of the weight b.
//   otherwise     out_e += a^T b over each expert's rows, where it has `part` rows of the gradient `out`.
#include "gemm/ring.cuh"

static_assert(CLUSTER == 1);

// A matrix from one of its rows on. A load that runs into the next expert's rows meets zeros, or its sums are dropped.
struct From {
    const TensorMap& map;
    int first;

    template <int BLOCKS> void load(void* shared, int row, int col, Barrier& landed) const {
        map.load<BLOCKS>(shared, first + row, col, landed);
    }
};

// Calls work(job, expert) for this block's jobs. Those that run together share few experts, whose weights stay in L2.
template <class Work>
inline void for_each_job(Vector<int> expert_of_tile, Vector<int> starts, int experts, int part, int n, int k, Work work) {
    constexpr int HEIGHT = ROW_TILES * TILE;
    int across = ceil_div(n, COL_TILES * TILE), down = ceil_div(part, HEIGHT);
    int jobs = (A_K_IN_ROW ? starts[experts] / HEIGHT : experts * down) * across;
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
        int tile = job / across, left = job % across * COL_TILES * TILE;
        if constexpr (A_K_IN_ROW) {
            work(Job{tile * HEIGHT, left, 0, 0, ceil_div(k, DEPTH)}, expert_of_tile[tile]);
        } else {
            int expert = tile / down, steps = (starts[expert + 1] - starts[expert]) / DEPTH;
            if (steps > 0) work(Job{tile % down * HEIGHT, left, 0, starts[expert], steps}, expert);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
experts_wgmma(const __grid_constant__ TensorMap out_map, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
              Matrix<Out> out, Vector<int> expert_of_tile, Vector<int> starts, int experts, int part, int n, int k) {
    auto each_job = [&](auto work) { for_each_job(expert_of_tile, starts, experts, part, n, k, work); };
    take_roles<Tiles>(
        [&] { a.prefetch(), b.prefetch(), out_map.prefetch(); },
        [&](auto& ring) {
            each_job([&](Job job, int expert) { produce(ring, job, From{a, 0}, From{b, A_K_IN_ROW ? expert * part : 0}); });
        },
        [&](auto& ring, int warp) {
            int turn = 0;
            each_job([&](Job job, int expert) {
                Sums sums = {};
                multiply_halves<T>(sums, ring, job.steps, warp / 4);
                int top = job.top + 16 * warp;
                if constexpr (!A_K_IN_ROW) {
                    if (top >= part) return;
                    top += expert * part;
                    add(sums, (const float*)out[top] + job.left, out.stride, 16, n - job.left);
                }
                send(sums, ring.memory.boxes[warp], turn, out_map, top, job.left);
            });
        });
}

LAUNCH(THREADS, sizeof(SharedStorage<Tiles>))
