// Fills one chunk's and head's part of the table of rotations. Its spare pairs get no rotation.
#include "mamba3/mamba3.cuh"

constexpr int THREADS = 32, AHEAD = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_turns(Matrix<Turn> table, Vector<Pair> phases, Matrix<float> rates, Vector<Steps> all_steps, int length) {
    Span span(blockIdx.x / HEADS, length);
    const Steps& steps = all_steps[blockIdx.x];
    wait_for_inputs();

    for (int m = threadIdx.x; m < TURN_WIDTH / 2; m += THREADS) {
        Pair base = m < ANGLES ? phases[i64(blockIdx.x) * ANGLES + m] : Pair{1.f, 0.f};
        float angle = 0.f;
        for (int first = 0; first < span.count; first += AHEAD) {
            Pair turn[AHEAD];
            repeat<AHEAD>([&](int j) {
                int i = first + j;
                float rate = m < ANGLES && i < span.count ? rates[span.first_token + i][m] : 0.f;
                if (steps.starts_document(i * ROWS)) base = {1.f, 0.f}, angle = 0.f;
                angle = wrap(fmaf(rate, steps.dt[i * ROWS], angle));
                turn[j] = base * rotation(angle);
            });
            repeat<AHEAD>([&](int j) {
                Turn* row = table[span.first_token + first + j] + blockIdx.x % HEADS * TURN_WIDTH;
                if (first + j < span.count) store<2>(row + 2 * m, {turn[j].re, turn[j].im});
            });
        }
    }
}

LAUNCH(THREADS, 0)
