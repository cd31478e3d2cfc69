// Walks rwkv8's n backwards, a thread for each column of each sequence:
//
//     dq_t = partial_t + dn          dw += dn norms[t]          dn = w dn + d_norms[t]
//
// `d_decay` gets a row for each sequence. `d_initial` and `d_final` may be absent. Constants: T, COLUMNS.
#include "extras/rho/decay.cuh"

constexpr int THREADS = 64, AHEAD = 16;  // tokens that a thread loads before it stores any

extern "C" __global__ void __launch_bounds__(THREADS)
rwkv8_norms_backward(Matrix<T> dq, Matrix<float> d_decay, Matrix<float> d_initial, Matrix<float> d_final, Matrix<float> partial,
                     Matrix<float> d_norms, Matrix<float> norms, Vector<float> raw_decay, Vector<int> positions, int sequences,
                     int length) {
    auto [sequence, col] = vector_of_thread<1>(COLUMNS);
    wait_for_inputs();
    if (sequence >= sequences) return;

    float w = row_decay(raw_decay[col]), dn = d_final ? d_final[sequence][col] : 0.f, dw = 0.f;
    NO_UNROLL for (i64 first = sequence * length, last = first + length - 1; last >= first; last -= AHEAD) {
        struct {
            float partial, d_norm, norm;
            int position;
        } tokens[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++)
            if (i64 t = last - i; t >= first) tokens[i] = {partial[t][col], d_norms[t][col], norms[t][col], positions[t]};
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (last - i < first) break;
            auto token = tokens[i];
            dq[last - i][col] = narrow<T>(token.position < 0 ? 0.f : token.partial + dn);
            if (token.position < 0) continue;
            dw = fmaf(dn, token.norm, dw);
            dn = token.position == 0 ? 0.f : fmaf(w, dn, token.d_norm);
        }
    }
    d_decay[sequence][col] = dw * row_decay_slope(raw_decay[col]);
    if (d_initial) d_initial[sequence][col] = dn;
}

LAUNCH(THREADS, 0)
