// The second half of a decode step: a thread merges one channel of one head over the spans, in order.
#include "attention/attention.cuh"

constexpr int THREADS = 64, AHEAD = 16;  // spans whose loads are in flight

extern "C" __global__ void __launch_bounds__(THREADS)
attention_step(Matrix<T> y, Vector<SpanSums> all_sums, Matrix<int> positions, int spans, int sequences) {
    auto [sequence, col] = vector_of_thread<1>(HEADS * HEAD_DIM);
    wait_for_inputs();
    if (sequence >= sequences) return;

    const SpanSums* sums = all_sums + (sequence * HEADS + col / HEAD_DIM) * spans;
    int used = ceil_div(positions[sequence][0] + 1, SPAN_PAGES * PAGE);
    float peak = LOWEST, total = 0.f, out = 0.f;
    for (int first = 0; first < used; first += AHEAD) {
        float peaks[AHEAD], totals[AHEAD], outs[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            const SpanSums& span = sums[smaller(first + i, used - 1)];
            peaks[i] = span.peak, totals[i] = span.total, outs[i] = span.out[col % HEAD_DIM];
        }
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + i >= used) break;
            Merge merge(peak, peaks[i]);
            peak = merge.peak, total = merge.of(total, totals[i]), out = merge.of(out, outs[i]);
        }
    }
    y[sequence][col] = narrow<T>(out * inverse_total(total));
}

LAUNCH(THREADS, 0)
