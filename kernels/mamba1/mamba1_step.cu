// One token of the scan, dt_proj included, for a strip of SHARE sequences. `initial` and `final` may be the same tensor.
// A warp takes 16 channels and lays them out as mma.sync lays out rows: a lane has two, eight apart.
// The sequences come in rounds of four. A channel's four lanes each prepare and finish one sequence of a round, and
// update a quad of the state of all four.
// Further constants: RANK, and SHARE (1, 4, 8 or 16).
#include "mamba1/scan.cuh"

constexpr int HELD = smaller(SHARE, 4), ROUNDS = SHARE / HELD;
constexpr int AHEAD = smaller(ROUNDS, 2);  // rounds whose states are on their way

// A block's sequences. Whatever lies beyond the last repeats it, and is not stored.
struct Sequences {
    int first, count;
    volatile int* slots;  // in shared memory: no store should wait for a load, and no register is free

    int operator[](int s) const { return first + smaller(s, count - 1); }
    int slot(int s) const { return slots[s]; }
    int own(int round) const { return (*this)[4 * round + lane_id() % 4]; }
};

// dt_proj r for a thread's two channels. It absorbs r in the order of the GEMM kernels, and so has their bits.
template <class Half> struct Projection {
    static constexpr int GROUPS = ceil_div(RANK, 16);
    u32 weights[GROUPS][4];

    // The two values that a lane holds of the eight columns from `first`.
    static u32 pair(const Half* row, int first) {
        int col = first + lane_id() % 4 * 2;
        auto one = [&](int at) { return load<1>(row + at, at < RANK).items[0].bits; };
        if constexpr (ALIGNED) return load<2>(row + col, col < RANK).words[0];
        else return one(col) | u32(one(col + 1)) << 16;
    }

    Projection(Matrix<Half> weight, int channel) {
        UNROLL for (int i = 0; i < 4 * GROUPS; i++)
            weights[i / 4][i % 4] = pair(weight[smaller(channel + i % 2 * 8, CHANNELS - 1)], i / 2 * 8);
    }

    void apply(float (&raw_dt)[ROUNDS][2], Matrix<Half> r, Sequences sequences) const {
        UNROLL for (int round = 0; round < ROUNDS; round += 2) {
            int column = lane_id() / 4;  // of the product, in which two rounds alternate
            const Half* input = r[sequences[4 * (round + column % 2) + column / 2]];
            float sums[4] = {};
            UNROLL for (int group = 0; group < GROUPS; group++) {
                u32 inputs[2] = {pair(input, 16 * group), pair(input, 16 * group + 8)};
                mma_16x8x16<Half>(sums, weights[group], inputs);
            }
            UNROLL for (int i = 0; i < 4; i++)
                if (round + i % 2 < ROUNDS) raw_dt[round + i % 2][i / 2] = widen(narrow<Half>(sums[i]));
        }
    }
};

template <> struct Projection<float> {
    Matrix<float> weight;
    int channel;

    void apply(float (&raw_dt)[ROUNDS][2], Matrix<float> r, Sequences sequences) const {
        UNROLL for (int i = 0; i < 2 * ROUNDS; i++) {
            const float *row = weight[smaller(channel + i % 2 * 8, CHANNELS - 1)], *input = r[sequences.own(i / 2)];
            float sum = 0.f;
            for (int k = 0; k < RANK; k++) sum = fmaf(input[k], row[k], sum);
            raw_dt[i / 2][i % 2] = sum;
        }
    }
};

// A thread's quads of a round's states, which may be read before wait_for_inputs.
struct States {
    float of[HELD][2][4];

    void read(Matrix<float> states, Sequences sequences, int round, int channel, int col) {
        UNROLL for (int i = 0; i < 2 * HELD; i++) {
            const float* row = states[sequences.slot(4 * round + i / 2)] + smaller(channel + i % 2 * 8, CHANNELS - 1) * STATE;
            float* to = of[i / 2][i % 2];
            if constexpr (ALIGNED) {
                uint4 quad = within<STATE>(col) ? __ldcg(reinterpret_cast<const uint4*>(row + col)) : uint4{};
                to[0] = __uint_as_float(quad.x), to[1] = __uint_as_float(quad.y);
                to[2] = __uint_as_float(quad.z), to[3] = __uint_as_float(quad.w);
            } else {
                each_of_four([&](int j) { to[j] = col + j < STATE ? __ldcg(row + col + j) : 0.f; });
            }
        }
    }
};

struct Keys {
    Quad<T> b[HELD], c[HELD];

    void read(Matrix<T> all_b, Matrix<T> all_c, Sequences sequences, int round, int col) {
        UNROLL for (int s = 0; s < HELD; s++) {
            int sequence = sequences[4 * round + s];
            b[s] = load_quad<STATE>(all_b[sequence], col), c[s] = load_quad<STATE>(all_c[sequence], col);
        }
    }
};

// With registers to spare, the compiler starts all loads before it uses any.
extern "C" __global__ void __launch_bounds__(THREADS, SHARE == 1 ? 1 : ROUNDS == 1 ? 4 : 3)
mamba1_step(Matrix<T> out, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<T> z, Matrix<T> r, Matrix<T> b,
            Matrix<T> c, Matrix<T> dt_proj, Vector<float> dt_bias, Matrix<float> a_log, Vector<float> skip,
            Matrix<int> positions, Vector<int> slots, int batch) {
    __shared__ int own_slots[THREADS / 32][SHARE];
    int first = blockIdx.x / STRIPS * SHARE, quad = lane_id() % 4;
    Sequences sequences{first, SHARE == 1 ? 1 : smaller(SHARE, batch - first), own_slots[warp_id()]};
    if (lane_id() < SHARE) sequences.slots[lane_id()] = slot_of(slots, sequences[lane_id()]);
    __syncwarp();
    int channel = blockIdx.x % STRIPS * STRIP + warp_id() * 16 + lane_id() / 4;
    auto column = [&](int k) { return smaller(channel + 8 * k, CHANNELS - 1); };

    Projection<T> projection{dt_proj, channel};
    float bias[2], through[2], rates[2][4];
    UNROLL for (int k = 0; k < 2; k++) {
        bias[k] = dt_bias[column(k)], through[k] = skip[column(k)];
        load_rates(rates[k], a_log, column(k), 4 * quad);
    }
    States old[AHEAD];
    UNROLL for (int round = 0; round < AHEAD; round++) old[round].read(initial, sequences, round, channel, 4 * quad);
    // Memory is idle while x_proj runs, so the other rounds' states come to L2 meanwhile.
    UNROLL for (int i = 8 * AHEAD; i < 8 * ROUNDS; i++)
        if (within<STATE>(4 * quad)) prefetch(initial[sequences.slot(i / 2)] + column(i % 2) * STATE + 4 * quad);
    wait_for_inputs();

    int position[ROUNDS];
    float input[ROUNDS][2], gate[ROUNDS][2], raw_dt[ROUNDS][2], y[ROUNDS][2];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int own = sequences.own(round);
        position[round] = positions[own][0];
        UNROLL for (int k = 0; k < 2; k++) input[round][k] = widen(x[own][column(k)]), gate[round][k] = widen(z[own][column(k)]);
    }
    Keys coming;
    if (ROUNDS == 1) coming.read(b, c, sequences, 0, 4 * quad);
    projection.apply(raw_dt, r, sequences);
    if (ROUNDS > 1) coming.read(b, c, sequences, 0, 4 * quad);

    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        int col = slice * SLICE + 4 * quad;
        UNROLL for (int k = 0; k < 2; k++)
            if (slice > 0) load_rates(rates[k], a_log, column(k), col);
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            // Calls read(round, column) for the round that comes so many later, which may be of the next slice.
            auto request = [&](int later, auto read) {
                int wraps = (round + later) / ROUNDS;
                if (slice + wraps < SLICES) read((round + later) % ROUNDS, col + wraps * SLICE);
            };
            Keys keys = coming;
            request(1, [&](int next, int at) { coming.read(b, c, sequences, next, at); });
            UNROLL for (int k = 0; k < 2; k++) {
                float dt = softplus(with_bias(raw_dt[round][k], bias[k], position[round])), terms[4];
                UNROLL for (int s = 0; s < HELD; s++) {
                    auto owners = [&](auto value) { return HELD == 1 ? value : shuffle(value, lane_id() - quad + s); };
                    float(&state)[4] = old[round % AHEAD].of[s][k];
                    // No bits at position 0. A choice would become a branch.
                    u32 kept = owners((position[round] | -position[round]) >> 31);
                    each_of_four([&](int i) { state[i] = __uint_as_float(__float_as_uint(state[i]) & kept); });
                    Step{owners(dt), owners(dt * input[round][k])}.advance(state, rates[k], keys.b[s]);
                    store_state(final[sequences.slot(4 * round + s)], channel + 8 * k, col, state, 4 * round + s < sequences.count);
                    terms[s] = dot(state, keys.c[s]);
                }
                float sum = HELD == 1 ? warp_sum<4>(terms[0]) : sum_over_slice<1>(terms);
                y[round][k] = slice == 0 ? sum : sum + y[round][k];
            }
            request(AHEAD, [&](int next, int at) { old[round % AHEAD].read(initial, sequences, next, channel, at); });
        }
    }

    UNROLL for (int round = 0; round < ROUNDS; round++) {
        UNROLL for (int k = 0; k < 2; k++) {
            float result = gated_output(y[round][k], through[k], input[round][k], gate[round][k]);
            if (4 * round + quad < sequences.count && channel + 8 * k < CHANNELS)
                out[sequences.own(round)][channel + 8 * k] = narrow<T>(result);
        }
    }
}

LAUNCH(THREADS, 0)
