// Fills one chunk's and head's part of the table of rotations. Its spare pairs get no rotation.
#include "lib/rows.cuh"
#include "mamba3/mamba3.cuh"

constexpr int THREADS = 32, AHEAD = 8;

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_turns(Rows<Turn, HEADS * TURN_WIDTH> table, Vector<Pair> phases, Rows<float, RATES_STRIDE> rates, Vector<Steps> all_steps,
             int length) {
    Span span(blockIdx.x / HEADS, length);
    const Steps& steps = all_steps[blockIdx.x];
    wait_for_inputs();

    for (int m = threadIdx.x; m < TURN_WIDTH / 2; m += THREADS) {
        Pair base = m < ANGLES ? phases[i64(blockIdx.x) * ANGLES + m] : Pair{1.f, 0.f};
        bool has_starts = steps.decays.document[CHUNK - 1] > 0;
        float angle = 0.f;
        NO_UNROLL for (int first = 0; first < span.count; first += AHEAD) {
            float rate[AHEAD], dt[AHEAD];
            repeat<AHEAD>([&](int j) {
                rate[j] = load<1>(rates[span.first_token + first + j] + m, m < ANGLES && first + j < span.count)[0];
                dt[j] = steps.dt[(first + j) * ROWS];
            });
            u32 starts = 0;
            NO_UNROLL for (int j = 0; has_starts && j < AHEAD; j++) starts |= u32(steps.starts_document((first + j) * ROWS)) << j;
            Turn* row = table[span.first_token + first] + blockIdx.x % HEADS * TURN_WIDTH + 2 * m;
            repeat<AHEAD>([&](int j) {
                if (starts >> j & 1) base = {1.f, 0.f}, angle = 0.f;
                angle = wrap(fmaf(rate[j], dt[j], angle));
                Pair turn = base * rotation(angle);
                if (first + j < span.count) store<2>(row + j * HEADS * TURN_WIDTH, {turn.re, turn.im});
            });
        }
    }
}

LAUNCH(THREADS, 0)
