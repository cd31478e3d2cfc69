// rwkv8's n, as each token finds it: norms[t] = n, and then n = w n + q_t. A thread walks one column of one sequence.
// `initial` and `final` may be absent, or the same tensor. Constants: T, COLUMNS.
#include "extras/rho/decay.cuh"

constexpr int THREADS = 64, AHEAD = 32;  // tokens that a thread loads before it stores any

extern "C" __global__ void __launch_bounds__(THREADS)
rwkv8_norms(Matrix<float> norms, Matrix<float> final, Matrix<float> initial, Matrix<T> q, Vector<int> slots,
            Vector<float> raw_decay, Vector<int> positions, int sequences, int length) {
    auto [sequence, col] = vector_of_thread<1>(COLUMNS);
    wait_for_inputs();
    if (sequence >= sequences) return;

    int slot = slot_of(slots, sequence);
    float w = row_decay(raw_decay[col]), n = initial ? initial[slot][col] : 0.f;
    NO_UNROLL for (i64 first = sequence * length, end = first + length; first < end; first += AHEAD) {
        T key[AHEAD];
        int position[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++)
            if (first + i < end) key[i] = q[first + i][col], position[i] = positions[first + i];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + i >= end) break;
            if (position[i] == 0) n = 0.f;
            norms[first + i][col] = n;
            if (position[i] >= 0) n = fmaf(w, n, widen(key[i]));
        }
    }
    if (final) final[slot][col] = n;
}

LAUNCH(THREADS, 0)
