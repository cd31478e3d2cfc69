// The first half of a decode step: a block blends one span of the cache, for SHARE query heads of one group.
#include "attention/step.cuh"

constexpr int AHEAD = 4, PACKS = HEADS / SHARE;  // AHEAD tokens are in flight for each team
static_assert(SHARE <= TEAMS && 64 % (AHEAD * TEAMS) == 0);

extern "C" __global__ void __launch_bounds__(THREADS, 3)
attention_step_spans(Vector<Blend> blends, Matrix<T> q, Matrix<float> cache, Matrix<int> positions, int capacity, int splits,
                     float scale) {
    __shared__ Blend of_thread[SHARE][THREADS];
    int head = blockIdx.x % PACKS * SHARE, split = blockIdx.x / PACKS % splits, sequence = blockIdx.x / PACKS / splits;
    wait_for_inputs();

    Channels queries[SHARE];
    Blend own[SHARE];
    UNROLL for (int h = 0; h < SHARE; h++)
        queries[h] = Channels::from(q[sequence] + (head + h) * HEAD_DIM), own[h] = Blend::empty();
    int past = remembered(positions[sequence], capacity), start = split * span_for(past);
    int end = smaller(start + span_for(past), past);
    if (start >= end) return;

    NO_UNROLL for (int first = start; first < end; first += AHEAD * TEAMS) {
        Channels keys[AHEAD], values[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) {
            int t = first + j * TEAMS + team();
            const float* key = cache[sequence] + i64(t) * KV_WIDTH + head / GROUP * HEAD_DIM;
            keys[j] = Channels::from(key, t < end), values[j] = Channels::from(key + KEYS, t < end);
        }
        UNROLL for (int j = 0; j < AHEAD; j++) {
            bool inside = first + j * TEAMS + team() < end;
            UNROLL for (int h = 0; h < SHARE; h++) {
                float score = queries[h].dot(keys[j]) * (scale * LOG2_E);
                own[h].absorb({inside ? score : -infinity(), 1.f, values[j]});
            }
        }
    }

    UNROLL for (int h = 0; h < SHARE; h++) of_thread[h][threadIdx.x] = own[h];
    __syncthreads();
    if (team() < SHARE)
        blends[((i64(sequence) * HEADS + head + team()) * splits + split) * LANES + member()] = join_teams(of_thread[team()]);
}

LAUNCH(THREADS, 0)
