// Walks the chunks of one sequence and head, and notes the rotations that each one starts with.
// `initial` and `final` may be the same tensor, and either may be absent. With PENDING, `final` stops at the settled tokens.
#include "mamba3/pending.cuh"

constexpr int THREADS = 64, AHEAD = 16;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_phases(Vector<Pair> phases, Matrix<float> final, Matrix<float> initial, Vector<Pair> sweeps, Vector<Steps> steps,
              Matrix<int> positions, int length, Vector<int> slots) {
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, chunks = ceil_div(length, SPAN);
    auto place = [&](int chunk) { return (i64(sequence) * chunks + chunk) * HEADS + head; };
    int slot = slot_of(slots, sequence);
    Last *old = last_of(initial, slot, head), *last = last_of(final, slot, head);
    wait_for_inputs();

    int tokens = PENDING ? settled(positions[sequence], length) : unpadded(positions[sequence], length);
    for (int m = threadIdx.x; m < ANGLES; m += THREADS) {
        Pair turn = old && positions[sequence][0] != 0 ? old->turn[m] : Pair{};
        for (int first = 0; first < chunks; first += AHEAD) {
            Pair sweep[AHEAD];
            int documents[AHEAD];
            repeat<AHEAD>([&](int i) {
                int chunk = smaller(first + i, chunks - 1);
                sweep[i] = sweeps[place(chunk) * ANGLES + m];
                documents[i] = steps[place(chunk)].decays.document[CHUNK - 1];
            });
            repeat<AHEAD>([&](int i) {
                if (first + i >= chunks) return;
                Pair start = phases[place(first + i) * ANGLES + m] = renormalize(turn);
                if ((first + i) * SPAN < tokens) turn = documents[i] ? sweep[i] : start * sweep[i];
            });
        }
        if (last) last->turn[m] = turn;
    }
}

LAUNCH(THREADS, 0)
