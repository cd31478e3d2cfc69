// One token of the scan, dt_proj included, for a strip of SHARE sequences. `initial` and `final` may be the same tensor.
// A warp takes 16 channels and lays them out as mma.sync lays out rows: a lane has two, eight apart.
// Further constants: RANK, and SHARE (at most 8).
#include "mamba1/scan.cuh"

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

    void apply(float (&raw_dt)[SHARE][2], Matrix<Half> r, int first, int count) const {
        const Half* input = r[first + smaller(lane_id() / 4, count - 1)];  // a sequence for each column of the product
        float sums[4] = {};
        UNROLL for (int group = 0; group < GROUPS; group++) {
            u32 inputs[2] = {pair(input, 16 * group), pair(input, 16 * group + 8)};
            mma_16x8x16<Half>(sums, weights[group], inputs);
        }
        UNROLL for (int s = 0; s < SHARE; s++) {
            UNROLL for (int k = 0; k < 2; k++) {
                float sum = SHARE == 1 ? sums[2 * k] : shuffle(sums[2 * k + s % 2], lane_id() / 4 * 4 + s / 2);
                raw_dt[s][k] = widen(narrow<Half>(sum));
            }
        }
    }
};

template <> struct Projection<float> {
    Matrix<float> weight;
    int channel;

    void apply(float (&raw_dt)[SHARE][2], Matrix<float> r, int first, int count) const {
        UNROLL for (int i = 0; i < 2 * SHARE; i++) {
            const float* row = weight[smaller(channel + i % 2 * 8, CHANNELS - 1)];
            const float* input = r[first + smaller(i / 2, count - 1)];
            float sum = 0.f;
            for (int k = 0; k < RANK; k++) sum = fmaf(input[k], row[k], sum);
            raw_dt[i / 2][i % 2] = sum;
        }
    }
};

// With registers to spare, the compiler starts all loads before it uses any.
extern "C" __global__ void __launch_bounds__(THREADS, SHARE == 1 ? 1 : 4)
mamba1_step(Matrix<T> out, Matrix<float> final, Matrix<float> initial, Matrix<T> x, Matrix<T> z, Matrix<T> r, Matrix<T> b,
            Matrix<T> c, Matrix<T> dt_proj, Vector<float> dt_bias, Matrix<float> a_log, Vector<float> skip,
            Matrix<int> positions, int sequences) {
    int first = blockIdx.x / STRIPS * SHARE, quad = lane_id() % 4;
    int count = SHARE == 1 ? 1 : smaller(SHARE, sequences - first);
    int channel = blockIdx.x % STRIPS * STRIP + warp_id() * 16 + lane_id() / 4;
    // Whatever lies beyond an edge repeats the last sequence or channel, and is not stored.
    auto sequence = [&](int s) { return first + smaller(s, count - 1); };
    auto column = [&](int k) { return smaller(channel + 8 * k, CHANNELS - 1); };

    Projection<T> projection{dt_proj, channel};
    float bias[2], through[2], rates[2][4];
    UNROLL for (int k = 0; k < 2; k++) {
        bias[k] = dt_bias[column(k)], through[k] = skip[column(k)];
        load_rates(rates[k], a_log, column(k), 4 * quad);
        UNROLL for (int s = 0; s < SHARE; s++) prefetch(initial[sequence(s)] + column(k) * STATE + quad * STATE / 4);
    }
    wait_for_inputs();

    int position[SHARE];
    float input[SHARE][2], gate[SHARE][2], raw_dt[SHARE][2], y[SHARE][2];
    Quad<float> old[SHARE][2];
    Quad<T> key[SHARE], query[SHARE];
    auto load_slice = [&](int col) {
        UNROLL for (int s = 0; s < SHARE; s++) {
            key[s] = load_quad<STATE>(b[sequence(s)], col), query[s] = load_quad<STATE>(c[sequence(s)], col);
            UNROLL for (int k = 0; k < 2; k++) old[s][k] = load_state(initial[sequence(s)], channel + 8 * k, col);
        }
    };
    load_slice(4 * quad);
    UNROLL for (int s = 0; s < SHARE; s++) {
        position[s] = positions[sequence(s)][0];
        UNROLL for (int k = 0; k < 2; k++)
            input[s][k] = widen(x[sequence(s)][column(k)]), gate[s][k] = widen(z[sequence(s)][column(k)]);
    }
    projection.apply(raw_dt, r, first, count);

    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        int col = slice * SLICE + 4 * quad;
        if (slice > 0) {
            load_slice(col);
            UNROLL for (int k = 0; k < 2; k++) load_rates(rates[k], a_log, column(k), col);
        }
        UNROLL for (int s = 0; s < SHARE; s++) {
            UNROLL for (int k = 0; k < 2; k++) {
                float state[4];
                u32 kept = (position[s] | -position[s]) >> 31;  // no bits at position 0; a choice would become a branch
                each_of_four([&](int i) { state[i] = __uint_as_float(__float_as_uint(old[s][k][i]) & kept); });
                float dt = softplus(with_bias(raw_dt[s][k], bias[k], position[s]));
                Step{dt, dt * input[s][k]}.advance(state, rates[k], key[s]);
                store_state(final[sequence(s)], channel + 8 * k, col, state, s < count);
                float sum = warp_sum<4>(dot(state, query[s]));
                y[s][k] = slice == 0 ? sum : sum + y[s][k];
            }
        }
    }

    UNROLL for (int s = 0; s < SHARE; s++) {
        int k = quad % 2;  // the first two lanes of the four finish a channel each
        auto own = [&](const float (&both)[2]) { return k ? both[1] : both[0]; };
        float result = gated_output(own(y[s]), own(through), own(input[s]), own(gate[s]));
        if (quad < 2 && s < count && channel + 8 * k < CHANNELS) out[first + s][channel + 8 * k] = narrow<T>(result);
    }
}

LAUNCH(THREADS, 0)
