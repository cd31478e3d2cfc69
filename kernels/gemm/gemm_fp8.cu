// out = a b^T (+ bias) (+ out) on Hopper, for the codes and scales of cast_fp8.cu. Slices and constants as in gemm_wgmma.cu.
// For each 128 values of K, a has a scale for each row, and b one for each 128 rows.
#include "gemm/fp8.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
gemm_fp8(const __grid_constant__ TensorMap out_map, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
         Matrix<Out> out, Matrix<float> a_scales, Matrix<float> b_scales, Vector<float> bias, int m, int n, int k, int slice_k,
         int slice_rows) {
    take_roles<Tiles>(
        [&] { a.prefetch(), b.prefetch(), out_map.prefetch(); },
        [&](auto& ring) { for_each_job(m, n, k, slice_k, [&](Job job) { produce_for<ACCUMULATE>(out_map, ring, job, a, b); }); },
        [&](auto& ring, int warp) {
            int turn = 0;
            for_each_job(m, n, k, slice_k, [&](Job job) {
                int top = job.top + 16 * warp, first = job.first_k / DEPTH;
                const float *rows[2], *cols[COL_TILES / 2];
                UNROLL for (int i = 0; i < 2; i++) rows[i] = a_scales[first] + smaller(top + lane_id() / 4 + 8 * i, m - 1);
                UNROLL for (int j = 0; j < COL_TILES / 2; j++)
                    cols[j] = b_scales[first] + smaller(job.left / 128 + j, (n - 1) / 128);
                Sums sums = {};
                multiply_fp8<T>(sums, ring, job.steps, warp / 4, [&] {
                    StepScales scales;
                    UNROLL for (int i = 0; i < 2; i++) scales.rows[i] = *rows[i], rows[i] += a_scales.stride;
                    UNROLL for (int j = 0; j < COL_TILES / 2; j++) scales.cols[j] = *cols[j], cols[j] += b_scales.stride;
                    return scales;
                });
                if (top >= m) return;
                if (bias) add(sums, bias + job.left, 0, 16, n - job.left);
                if constexpr (ACCUMULATE) add<true>(sums, (const float*)out[top] + job.left, out.stride, m - top, n - job.left);
                send(sums, ring.memory.boxes[warp], turn, out_map, job.slice * slice_rows + top, job.left);
            });
        });
}

LAUNCH(THREADS, sizeof(SharedStorage<Tiles>))
