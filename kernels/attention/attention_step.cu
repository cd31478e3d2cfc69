// The second half of a decode step: a block joins one head's spans with the new token, and puts that in the cache.
#include "attention/step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
attention_step(Matrix<T> y, Vector<Blend> blends, Matrix<T> kv, Matrix<T> q, Matrix<float> cache, Matrix<int> positions,
               int capacity, int splits, float scale) {
    __shared__ Blend of_thread[THREADS];
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, col = head / GROUP * HEAD_DIM;
    wait_for_inputs();

    int position = positions[sequence][0], past = remembered(positions[sequence], capacity);
    Channels key = Channels::from(kv[sequence] + col), value = Channels::from(kv[sequence] + KEYS + col);
    float score = Channels::from(q[sequence] + head * HEAD_DIM).dot(key) * (scale * LOG2_E);

    Blend own = Blend::empty();
    _Pragma("unroll 4") for (int split = team(); split < ceil_div(past, span_for(past)); split += TEAMS)
        own.absorb(blends[(i64(blockIdx.x) * splits + split) * LANES + member()]);
    of_thread[threadIdx.x] = own;
    __syncthreads();
    if (team() > 0) return;

    Blend whole = join_teams(of_thread);
    whole.absorb({score, 1.f, value});
    whole.sum.write(y[sequence] + head * HEAD_DIM, fast_reciprocal(whole.total));
    if (head % GROUP == 0 && position >= 0 && position < capacity) {
        float* entry = cache[sequence] + i64(position) * KV_WIDTH;
        key.write(entry + col), value.write(entry + KEYS + col);
    }
}

LAUNCH(THREADS, 0)
