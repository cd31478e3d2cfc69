// The head's GEMM, in the frame of gemm/ring.cuh, with the epilogue of shares.cuh. Only if LEARNING are shares written.
#include "gemm/ring.cuh"
#include "loss/shares.cuh"

static_assert(GROUP == TILE);

// Where value i of a group lies in a thread's sums, for its upper row (0) or its lower (1), and its column in the job.
constexpr int place(int group, int half, int i) { return 32 * group + i / 2 * 4 + 2 * half + i % 2; }
inline int column(int group, int i) { return group * GROUP + i / 2 * 8 + lane_id() % 4 * 2 + i % 2; }

template <class Visit> inline void each_logit(Sums& sums, int half, Visit visit) {
    UNROLL for (int group = 0; group < COL_TILES; group++) {
        UNROLL for (int i = 0; i < GROUP / 4; i++) visit(column(group, i), sums[place(group, half, i)]);
    }
}

// Turns a group of one row into shares.
inline Mass share_out(Sums& sums, int group, int half, float reference) {
    float values[GROUP / 4];
    UNROLL for (int i = 0; i < GROUP / 4; i++) values[i] = sums[place(group, half, i)];
    Mass mass = group_mass(values);
    float factor = share_factor(mass.top, reference);
    UNROLL for (int i = 0; i < GROUP / 4; i++) sums[place(group, half, i)] = values[i] * factor;
    return mass;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
loss_wgmma(const __grid_constant__ TensorMap shares, const __grid_constant__ TensorMap features,
           const __grid_constant__ TensorMap head, Matrix<Mass> masses, Vector<float> target_logits, Vector<float> references,
           Vector<int> targets, int m, int n, int k) {
    auto consumer = [&](Ring<Tiles>& ring, int warp) {
        int turn = 0;
        for_each_job(m, n, k, k, [&](Job job) {
            int top = job.top + 16 * warp, upper = top + lane_id() / 4, cols = n - job.left, target[2];
            float reference[2];
            UNROLL for (int half = 0; half < 2; half++) {
                int row = smaller(upper + 8 * half, m - 1);
                target[half] = targets[row], reference[half] = references[row];
            }
            Sums sums = {};
            multiply_halves<T>(sums, ring, job.steps, warp / 4);
            if (top >= m) return;

            UNROLL for (int half = 0; half < 2; half++) {
                int wanted = target[half] - job.left;
                if (wanted >= 0 && wanted < COL_TILES * TILE && wanted % 8 / 2 == lane_id() % 4 && upper + 8 * half < m) {
                    float found = 0.f;
                    each_logit(sums, half, [&](int col, float logit) { found = col == wanted ? logit : found; });
                    target_logits[upper + 8 * half] = found;
                }
                if (cols < COL_TILES * TILE)
                    each_logit(sums, half, [&](int col, float& logit) { logit = col < cols ? logit : -infinity(); });
            }
            UNROLL for (int group = 0; group < COL_TILES; group++) {
                UNROLL for (int half = 0; half < 2; half++) {
                    Mass mass = share_out(sums, group, half, reference[half]);
                    if (lane_id() % 4 == group && group * GROUP < cols && upper + 8 * half < m)
                        masses[upper + 8 * half][job.left / GROUP + group] = mass;
                }
            }
            if constexpr (LEARNING) send(sums, ring.memory.boxes[warp], turn, shares, top, job.left);
        });
    };
    take_roles<Tiles>([&] { features.prefetch(), head.prefetch(), shares.prefetch(); },
                      [&](Ring<Tiles>& ring) { for_each_job(m, n, k, k, [&](Job job) { produce(ring, job, features, head); }); },
                      consumer);
}

LAUNCH(THREADS, sizeof(SharedStorage<Tiles>))
