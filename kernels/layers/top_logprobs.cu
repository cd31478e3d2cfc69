// Each row's likeliest ids, best first, and their log-probabilities. A block takes a row, and finds one id in each round.
// Only the ids below `vocab` count, and once they run out the id is -1.
#include "layers/contest.cuh"
#include "layers/log_softmax.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
top_logprobs(Matrix<float> all_logits, Matrix<int> ids, Matrix<float> logprobs, Vector<int> counts, int vocab, int width) {
    wait_for_inputs();
    int row = blockIdx.x, count = counts[row];
    if (count == 0) return;

    const float* logits = all_logits[row];
    LogSoftmax logprob = log_softmax<THREADS, (VEC > 1)>(logits, width);
    // A thread offers the best id of its share that has not yet won, so only the winner's thread must look again.
    auto best_after = [&](Contest last) {
        Contest next;
        for (int id = threadIdx.x; id < vocab; id += THREADS) {
            float logit = logits[id];
            if (logit < last.best || (logit == last.best && id > last.best_id)) next.offer(id, logit);
        }
        return next;
    };
    Contest own = best_after({infinity(), -1});
    for (int rank = 0; rank < count; rank++) {
        bool any_left = highest(own.best) > -infinity();
        int id = own.winner();
        if (threadIdx.x == 0) ids[row][rank] = any_left ? id : -1, logprobs[row][rank] = logprob.of(logits[id]);
        if (any_left && id % THREADS == threadIdx.x) own = best_after(own);
    }
}

LAUNCH(THREADS, 0)
