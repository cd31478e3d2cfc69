// Sums up a segment of `span` tokens, so that the backward passes of a sequence's segments can run side by side:
//
//     the state's gradient ahead of the segment = exp2(elapsed rate) (its gradient behind the segment) + own
//
// Each segment but a sequence's first gets a row of `summaries`: `own` as (CHANNELS, STATE), then each channel's `elapsed`.
// A block takes one slice of one strip.
#include "mamba1/scan.cuh"

using Own = Spot<STRIP>;
using Query = Spot<SLICE>;
constexpr int TOKENS = Query::DOWN, PASSES = TOKENS / Own::DOWN;

struct SharedStorage {
    alignas(16) Step steps[TOKENS][STRIP];  // dy takes the place of what is written
    alignas(16) float c[TOKENS][SLICE];
};

extern "C" __global__ void __launch_bounds__(THREADS, 3)
mamba1_segments(Matrix<float> summaries, Matrix<T> d_out, Matrix<T> z, Matrix<T> raw_dt, Matrix<T> c, Vector<float> dt_bias,
                Matrix<float> a_log, Matrix<int> positions, int length, int span) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int left = blockIdx.x % STRIPS * STRIP, slice = blockIdx.x / STRIPS % SLICES, summary = blockIdx.x / STRIPS / SLICES;
    int later = ceil_div(length, span) - 1, sequence = summary / later, first = (summary % later + 1) * span;
    int col = left + Own::col(), channel = left + 2 * channel_group(), state_col = slice * SLICE + 4 * state_quad();
    Quad<float> bias = load_quad<CHANNELS>(dt_bias.data, col);
    float rates[2][4], d_state[2][4] = {}, elapsed[2] = {};
    UNROLL for (int k = 0; k < 2; k++) load_rates(rates[k], a_log, channel + k, state_col);
    wait_for_inputs();

    Quad<T> d[PASSES], gate[PASSES], raw[PASSES], query;
    int position[PASSES];
    auto fetch = [&](int start) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Token token(sequence, start + Own::row(pass), length);
            d[pass] = token.read(d_out, col), gate[pass] = token.read(z, col, HAS_Z), raw[pass] = token.read(raw_dt, col);
            position[pass] = token.position(positions);
        }
        query = load_quad<STATE>(Token(sequence, start + Query::row(0), length).in(c), slice * SLICE + Query::col());
    };

    int last = (smaller(first + span, length) - 1) / TOKENS * TOKENS;
    fetch(last);
    NO_UNROLL for (int start = last; start >= first; start -= TOKENS) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Steps<4> steps;
            each_of_four([&](int i) {
                steps.of[i] = Step::of(softplus(with_bias(raw[pass][i], bias[i], position[pass])), 0.f, position[pass]);
                steps.of[i].written = (position[pass] < 0 ? 0.f : d[pass][i]) * gate_of(gate[pass][i]);
            });
            *reinterpret_cast<Steps<4>*>(memory.steps[Own::row(pass)] + Own::col()) = steps;
        }
        store<4>(memory.c[Query::row(0)] + Query::col(), {query[0], query[1], query[2], query[3]});
        fetch(start - TOKENS);
        __syncthreads();

        _Pragma("unroll 8") for (int t = TOKENS - 1; t >= 0; t--) {
            auto steps = reinterpret_cast<Steps<2>*>(memory.steps[t])[channel_group()];
            Quad<float> read = load<4>(memory.c[t] + 4 * state_quad());
            UNROLL for (int k = 0; k < 2; k++) {
                Step step = steps.of[k];
                auto& own = d_state[k];
                each_of_four([&](int i) { own[i] = fmaf(step.written, read[i], own[i]) * step.decay(rates[k][i]); });
                elapsed[k] += step.elapsed;
            }
        }
        __syncthreads();
    }

    UNROLL for (int k = 0; k < 2; k++) {
        store_state(summaries[summary], channel + k, state_col, d_state[k]);
        if (state_col == 0 && channel + k < CHANNELS) summaries[summary][CHANNELS * STATE + channel + k] = elapsed[k];
    }
}

LAUNCH(THREADS, sizeof(SharedStorage))
