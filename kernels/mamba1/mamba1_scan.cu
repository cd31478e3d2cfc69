// The forward pass. A block walks one sequence, with OWN channels in each thread: a whole strip, or half of one.
// `initial` and `final` may be the same tensor. They and `checkpoints`, the state ahead of each chunk, may be absent.
#include "mamba1/scan.cuh"

constexpr int TOKENS = 2 * CHUNK, WIDTH = STRIP / 2 * OWN, BLOCKS = ceil_div(CHANNELS, WIDTH);
using Own = Spot<WIDTH>;
constexpr int PASSES = TOKENS / Own::DOWN, KEY_PASSES = TOKENS / KeySpot::DOWN;

struct SharedStorage {
    alignas(16) Step steps[TOKENS][WIDTH];
    alignas(16) float keys[TOKENS][2 * SLICE];
    StateSums<TOKENS, WIDTH> y;
};

// A thread's part of a tile, which is on its way from memory while the block works on the tile before.
struct Inputs {
    Quad<T> x[PASSES], z[PASSES], raw_dt[PASSES], keys[KEY_PASSES];
    int positions[PASSES];
};

inline void walk_chunk(SharedStorage& memory, int top, int slice, float (&state)[OWN][4], const float (&rates)[OWN][4]) {
    float y[CHUNK / 4][OWN][4];
    UNROLL for (int t = 0; t < CHUNK; t++) {
        auto steps = reinterpret_cast<Steps<OWN>*>(memory.steps[top + t])[channel_group()];
        const float* keys = memory.keys[top + t] + 4 * state_quad();
        Quad<float> b = load<4>(keys), c = load<4>(keys + SLICE);
        UNROLL for (int k = 0; k < OWN; k++) {
            steps.of[k].advance(state[k], rates[k], b);
            y[t / 4][k][t % 4] = dot(state[k], c);
        }
    }
    UNROLL for (int t = 0; t < CHUNK; t += 4) memory.y.add(top + t, slice, y[t / 4]);
}

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(T) == 2 && ALIGNED && SLICES == 1 ? 3 : 2)
mamba1_scan(Matrix<T> out, Matrix<T> checkpoints, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<T> z,
            Matrix<T> raw_dt, Matrix<T> b, Matrix<T> c, Vector<float> dt_bias, Matrix<float> a_log, Vector<float> skip,
            Matrix<int> positions, Vector<int> slots, int length) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int sequence = blockIdx.x / BLOCKS, left = blockIdx.x % BLOCKS * WIDTH;
    int col = left + Own::col(), channel = left + channel_group() * OWN;
    i64 first_chunk = i64(sequence) * ceil_div(length, CHUNK);
    Quad<float> bias = load_quad<CHANNELS>(dt_bias.data, col), through = load_quad<CHANNELS>(skip.data, col);
    wait_for_inputs();

    auto fetch = [&](int start) {
        Inputs inputs;
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Token token(sequence, start + Own::row(pass), length);
            inputs.x[pass] = token.read(x, col), inputs.z[pass] = token.read(z, col, HAS_Z);
            inputs.raw_dt[pass] = token.read(raw_dt, col), inputs.positions[pass] = token.position(positions);
        }
        UNROLL for (int pass = 0; pass < KEY_PASSES; pass++)
            inputs.keys[pass] = load_keys(b, c, Token(sequence, start + KeySpot::row(pass), length), 0);
        return inputs;
    };
    Inputs next = fetch(0);

    float state[SLICES][OWN][4], rates[SLICES][OWN][4];
    bool goes_on = initial && positions[sequence][0] != 0;
    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int k = 0; k < OWN; k++) {
            load_rates(rates[slice][k], a_log, channel + k, slice * SLICE + 4 * state_quad());
            copy(state[slice][k], load_state(initial[slot_of(slots, sequence)], channel + k, slice * SLICE + 4 * state_quad(), goes_on));
        }
    }

    NO_UNROLL for (int start = 0; start < length; start += TOKENS) {
        Inputs now = next;
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Steps<4> steps;
            each_of_four([&](int i) {
                float dt = softplus(with_bias(now.raw_dt[pass][i], bias[i], now.positions[pass]));
                steps.of[i] = Step::of(dt, now.x[pass][i], now.positions[pass]);
            });
            *reinterpret_cast<Steps<4>*>(memory.steps[Own::row(pass)] + Own::col()) = steps;
        }
        next = fetch(start + TOKENS);

        NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
            UNROLL for (int pass = 0; pass < KEY_PASSES; pass++) {
                Token token(sequence, start + KeySpot::row(pass), length);
                float keys[4];
                copy(keys, slice == 0 ? now.keys[pass] : load_keys(b, c, token, slice));
                store(memory.keys[KeySpot::row(pass)] + KeySpot::col(), keys);
            }
            __syncthreads();
            NO_UNROLL for (int top = 0; top < smaller(TOKENS, length - start); top += CHUNK) {
                T* checkpoint = checkpoints[first_chunk + (start + top) / CHUNK];
                UNROLL for (int k = 0; k < OWN; k++)
                    if (checkpoints) store(checkpoint + checkpoint_column(slice, channel + k), state[slice][k]);
                walk_chunk(memory, top, slice, state[slice], rates[slice]);
            }
            __syncthreads();
        }

        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Quad<float> y = memory.y.quad(Own::row(pass));
            float result[4];
            each_of_four([&](int i) { result[i] = gated_output(y[i], through[i], now.x[pass][i], now.z[pass][i]); });
            Token(sequence, start + Own::row(pass), length).write(out, col, result);
        }
    }

    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int k = 0; k < OWN; k++)
            store_state(final[slot_of(slots, sequence)], channel + k, slice * SLICE + 4 * state_quad(), state[slice][k],
                        bool(final));
    }
}

LAUNCH(THREADS, sizeof(SharedStorage))
