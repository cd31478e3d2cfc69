// The products of problem.cuh on Hopper, in 16 or 8 bits. ring.cuh says which thread owns what.
// Bytes lie along K, and BITS counts the bits that a and b both have set. A WHOLE out leaves through TMA.
#include "gemm/matmul/problem.cuh"
#include "gemm/fp8.cuh"
#include "lib/hopper_slots.cuh"

struct Maps {
    TensorMap a, b, out;
};

template <class Work> inline void for_each_job(const Table<Problem>& problems, int jobs, Work work) {
    int index = 0;
    for (int job = blockIdx.x / CLUSTER; job < jobs; job += gridDim.x / CLUSTER) {
        int number = find(problems, job, index);
        const Problem& problem = problems[index];
        work(index, Shares(problem.m, problem.n).job<false>(number, problem.k));
    }
}

inline StepScales unscaled() {
    StepScales ones = {{1.f, 1.f}};
    for (float& scale : ones.cols) scale = 1.f;
    return ones;
}

// Calls use(sums) with a warpgroup's sums over the next stages.
template <class In, class Use> inline void multiply(Ring<Tiles>& ring, int steps, int warpgroup, Use use) {
    if constexpr (is_whole<In>) {
        i32 sums[32 * COL_TILES] = {};
        pin(sums);
        consume(ring, steps, [&](Tiles& stage) {
            UNROLL for (int k = 0; k < 4; k++)
                wgmma_whole<In, BITS>(sums, describe<true>(stage.a[warpgroup], k), describe<true>(stage.b, k));
        });
        pin(sums);
        use(sums);
    } else {
        Sums sums = {};
        if constexpr (is_fp8<In>) multiply_fp8<In>(sums, ring, steps, warpgroup, unscaled);
        else multiply_halves<In>(sums, ring, steps, warpgroup);
        use(sums);
    }
}

// Brings a warp's rows of c, and its bias, into L2 while it multiplies. Two lanes take a row.
inline void prefetch_addends(const Problem& problem, int slot, int top, int left) {
    int row = top + lane_id() / 2, end = smaller(problem.n, left + COL_TILES * TILE);
    constexpr int LINE = 128 / sizeof(Added);
    if (problem.c.first && row < problem.m && !NIBBLES)
        for (int col = left + lane_id() % 2 * LINE; col < end; col += 2 * LINE) prefetch(problem.c[slot][row] + col);
    if (problem.bias && left + 8 * lane_id() < end) prefetch(problem.bias + (left + 8 * lane_id()));
}

// ring.cuh's put, for an Out of any size.
inline void put_any(Box& box, int lane, int byte, const float* values) {
    if constexpr (sizeof(Out) > 1) return put(box, lane, byte, values);
    UNROLL for (int pair = 0; pair < 8; pair++) {
        u8* place = box.at(lane / 4 + Fragments::row(pair), byte + Fragments::col(pair) + lane % 4 * 2);
        *(Pair<Out>*)place = round_pair<Out>(values[2 * pair], values[2 * pair + 1]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
matmul_wgmma(const __grid_constant__ Table<Maps> maps, const __grid_constant__ Table<Problem> problems, Scales scales, int jobs) {
    auto producer = [&](Ring<Tiles>& ring) {
        for_each_job(problems, jobs, [&](int index, Job job) {
            SlotMap a{maps[index].a, job.slice * problems[index].a_step}, b{maps[index].b, job.slice * problems[index].b_step};
            produce(ring, job, a, b);
        });
    };
    auto consumer = [&](Ring<Tiles>& ring, int warp) {
        int turn = 0;
        for_each_job(problems, jobs, [&](int index, Job job) {
            const Problem& problem = problems[index];
            int top = job.top + 16 * warp;
            prefetch_addends(problem, job.slice, top, job.left);
            multiply<T>(ring, job.steps, warp / 4, [&](const auto& sums) {
                if (top >= problem.m) return;
                Epilogue<Fragments> epilogue{problem, job.slice, top + lane_id() / 4, job.left + lane_id() % 4 * 2};
                Sums z;
                epilogue.finish(z, sums, scales);
                if constexpr (WHOLE) send<put_any>(z, ring.memory.boxes[warp], turn, SlotMap{maps[index].out, job.slice}, top, job.left);
                else epilogue.write(z);
            });
        });
    };
    take_roles<Tiles>([&] { maps[0].a.prefetch(), maps[0].b.prefetch(); }, producer, consumer);
}

LAUNCH(THREADS, sizeof(SharedStorage<Tiles>))
