// conv.cu for one token of each sequence. A thread takes VEC channels. `initial` and `final` may be the same tensor.
#include "layers/filter.cuh"

constexpr int THREADS = 128;

extern "C" __global__ void __launch_bounds__(THREADS)
conv_step(Matrix<T> out, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<float> weight, Vector<float> bias,
          Matrix<int> positions, Vector<int> slots, int sequences, int width) {
    auto [sequence, col] = vector_of_thread<VEC>(width);
    Filter<TAPS, VEC> filter;
    filter.read(weight, bias, col);
    int nearest = smaller(sequence, sequences - 1), position = __ldcg(positions[nearest]), slot = slot_of(slots, nearest);
    filter.recall(initial[slot] + col, width);
    wait_for_inputs();
    if (sequence >= sequences) return;

    float result[VEC];
    Filter<TAPS, VEC> before = filter;
    filter.step(result, load<VEC>(x[sequence] + col), position);
    UNROLL for (int i = 0; i < VEC; i++) result[i] = SILU ? silu(result[i]) : result[i];
    store(out[sequence] + col, result);
    if (position < 0) filter = before;  // padding leaves the state as it was
    filter.keep(final[slot] + col, width);
}

LAUNCH(THREADS, 0)
