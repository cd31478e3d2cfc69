// The backward pass. A block walks one strip of one segment (`span` tokens of a sequence) from its end, a chunk at a time.
//
// From the chunk's checkpoint it first finds the state ahead of every fourth token. Then, last four first, it repeats
// their steps with every state and decay kept in registers, and undoes them.
//
// The gradients of b and c are sums over channels: in a thread, across a warp by shuffles, across the block in shared
// memory, and across strips through `key_partials`, which is (token, strip, slice, b or c, SLICE).
// A segment leaves a row of `partials`: the gradients of a_log, dt_bias and skip.
// `out`, if present, gets the forward pass's result again, as the rounded checkpoints give it.
#include "mamba1/scan.cuh"

using Own = Spot<STRIP>;
constexpr int PASSES = CHUNK / Own::DOWN, WARPS = THREADS / 32;
static_assert(KeySpot::DOWN == CHUNK);

// Each quarter of a warp keeps its quads of the state in an order of its own: place i holds value i ^ twist().
// What one lane must hand over in a sum across quarters then lies in the same registers in all of them.
inline int twist() { return lane_id() / 8; }

inline void twist(float (&values)[4]) {
    UNROLL for (int bit = 1; bit <= 2; bit++) {
        float other[4];
        each_of_four([&](int i) { other[i] = values[i ^ bit]; });
        each_of_four([&](int i) { values[i] = twist() & bit ? other[i] : values[i]; });
    }
}

// The sum over the quarters of value twist() of a twisted quad.
inline float sum_over_quarters(const float (&values)[4]) {
    float even = values[0] + shuffle_xor(values[2], 16), odd = values[1] + shuffle_xor(values[3], 16);
    return even + shuffle_xor(odd, 8);
}

// What a thread carries along for one slice of its two channels, twisted.
struct Carried {
    float rates[2][4], d_state[2][4], d_rates[2][4];
};

// A thread's quads of one token, on their way from memory.
struct Inputs {
    Quad<T> x, z, raw_dt, d_out;
    int position;
};

struct SharedStorage {
    alignas(16) Step steps[CHUNK][STRIP];
    alignas(16) float dy[CHUNK][STRIP], bias[STRIP], skip[STRIP];
    Quad<float> keys[CHUNK][4][8];  // in each twisted order; odd ones have c first, to use other banks
    StateSums<CHUNK, STRIP> y, d_written, d_elapsed;
    alignas(16) float d_keys[WARPS][CHUNK][2 * SLICE];

    // What each thread sets aside for itself.
    Quad<T> x[PASSES][THREADS], z[PASSES][THREADS];
    Quad<float> dt[PASSES][THREADS], dt_slope[PASSES][THREADS], gate_slope[PASSES][THREADS];
    Quad<float> states[CHUNK / 4 - 1][2][THREADS], d_bias[THREADS], d_skip[THREADS];

    Steps<2> own_steps(int t) { return reinterpret_cast<Steps<2>*>(steps[t])[channel_group()]; }
    Quad<float> b(int t) { return keys[t][twist()][state_quad() + twist() % 2 * 4]; }
    Quad<float> c(int t) { return keys[t][twist()][state_quad() + 4 - twist() % 2 * 4]; }

    // Odd tokens have c first here too.
    float* d_key(int warp, int t, int col) { return d_keys[warp][t] + (col ^ t % 2 * SLICE); }

    // Finishes the warp's sums for the even token t and the next, in the columns from `first`.
    void put_keys(int t, int first, const float (&sums)[2]) {
        *d_key(warp_id(), t + lane_id() % 2, first + 4 * state_quad() + twist()) = trade<1>(sums[0], sums[1]);
    }
};

static_assert(sizeof(T) == 4 || sizeof(SharedStorage) <= 75 * 1024, "three blocks share a multiprocessor of an H100");

inline void undo_four_steps(SharedStorage& memory, int top, int slice, const float (&before)[2][4], Carried& own) {
    float states[5][2][4], decays[4][2][4], y[2][4], dc[2];
    UNROLL for (int k = 0; k < 2; k++) each_of_four([&](int i) { states[0][k][i] = before[k][i]; });
    UNROLL for (int t = 0; t < 4; t++) {
        Steps<2> steps = memory.own_steps(top + t);
        Quad<float> b = memory.b(top + t), c = memory.c(top + t);
        auto dy = load<2>(memory.dy[top + t] + 2 * channel_group());
        UNROLL for (int k = 0; k < 2; k++) {
            each_of_four([&](int i) {
                decays[t][k][i] = steps.of[k].decay(own.rates[k][i]);
                states[t + 1][k][i] = fmaf(decays[t][k][i], states[t][k][i], steps.of[k].written * b[i]);
            });
            y[k][t] = dot(states[t + 1][k], c);
        }
        float terms[4];
        each_of_four([&](int i) { terms[i] = fmaf(dy[1], states[t + 1][1][i], dy[0] * states[t + 1][0][i]); });
        dc[t % 2] = sum_over_quarters(terms);
        if (t % 2 == 1) memory.put_keys(top + t - 1, SLICE, dc);
    }
    memory.y.add(top, slice, y);

    float d_written[2][4], d_elapsed[2][4] = {}, db[2];
    UNROLL for (int t = 3; t >= 0; t--) {
        Steps<2> steps = memory.own_steps(top + t);
        Quad<float> b = memory.b(top + t), c = memory.c(top + t);
        auto dy = load<2>(memory.dy[top + t] + 2 * channel_group());
        float terms[4] = {};
        UNROLL for (int k = 0; k < 2; k++) {
            auto& d = own.d_state[k];
            each_of_four([&](int i) { d[i] = fmaf(dy[k], c[i], d[i]); });
            d_written[k][t] = dot(d, b);
            each_of_four([&](int i) {
                terms[i] = fmaf(d[i], steps.of[k].written, terms[i]);
                d[i] *= decays[t][k][i];
                float d_log_decay = d[i] * states[t][k][i];
                d_elapsed[k][t] = fmaf(d_log_decay, own.rates[k][i], d_elapsed[k][t]);
                own.d_rates[k][i] = fmaf(d_log_decay, steps.of[k].elapsed, own.d_rates[k][i]);
            });
        }
        db[t % 2] = sum_over_quarters(terms);
        if (t % 2 == 0) memory.put_keys(top + t, 0, db);
    }
    memory.d_written.add(top, slice, d_written);
    memory.d_elapsed.add(top, slice, d_elapsed);
}

inline void undo_chunk(SharedStorage& memory, int slice, float (&state)[2][4], Carried& own) {
    UNROLL for (int t = 0; t < CHUNK - 4; t++) {
        Steps<2> steps = memory.own_steps(t);
        UNROLL for (int k = 0; k < 2; k++) {
            if (t % 4 == 0) memory.states[t / 4][k][threadIdx.x].set(state[k]);
            steps.of[k].advance(state[k], own.rates[k], memory.b(t));
        }
    }
    _Pragma("unroll 2") for (int top = CHUNK - 4; top >= 0; top -= 4) {
        undo_four_steps(memory, top, slice, state, own);
        UNROLL for (int k = 0; k < 2; k++)
            if (top > 0) copy(state[k], memory.states[top / 4 - 1][k][threadIdx.x]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(T) == 2 && ALIGNED && SLICES == 1 ? 3 : 2)
mamba1_scan_backward(Matrix<T> out, Matrix<T> dx, Matrix<T> dz, Matrix<T> d_raw_dt, Matrix<float> key_partials,
                     Matrix<float> partials, Matrix<float> d_initial, Matrix<T> d_out, Matrix<float> d_final,
                     Matrix<float> summaries, Matrix<T> checkpoints, Matrix<T> x, Matrix<T> z, Matrix<T> raw_dt, Matrix<T> b,
                     Matrix<T> c, Vector<float> skip, Vector<float> dt_bias, Matrix<float> a_log, Matrix<int> positions,
                     int length, int span) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int strip = blockIdx.x % STRIPS, part = blockIdx.x / STRIPS, segments = ceil_div(length, span);
    int sequence = part / segments, segment = part % segments, first = segment * span;
    int col = strip * STRIP + Own::col(), channel = strip * STRIP + 2 * channel_group();
    i64 first_chunk = i64(sequence) * ceil_div(length, CHUNK);
    if (threadIdx.x < STRIP) {
        int own = smaller(strip * STRIP + threadIdx.x, CHANNELS - 1);
        memory.bias[threadIdx.x] = dt_bias[own], memory.skip[threadIdx.x] = skip[own];
    }
    __syncthreads();
    wait_for_inputs();

    Carried carried[SLICES] = {};
    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int k = 0; k < 2; k++) {
            auto &rates = carried[slice].rates[k], &d = carried[slice].d_state[k];
            int state_col = slice * SLICE + 4 * state_quad();
            load_rates(rates, a_log, channel + k, state_col);
            copy(d, load_state(d_final[sequence], channel + k, state_col, bool(d_final)));
            for (int later = segments - 1; later > segment; later--) {
                const float* summary = summaries[sequence * (segments - 1) + later - 1];
                Quad<float> own = load_state(summary, channel + k, state_col);
                float elapsed = summary[CHANNELS * STATE + smaller(channel + k, CHANNELS - 1)];
                each_of_four([&](int i) { d[i] = fmaf(fast_exp2(elapsed * rates[i]), d[i], own[i]); });
            }
            twist(rates), twist(d);
        }
    }

    Inputs next[PASSES];
    Quad<T> keys, checkpoint[2];
    auto fetch_slice = [&](int start, int slice) {
        keys = load_keys(b, c, Token(sequence, start + KeySpot::row(0), length), slice);
        const T* row = checkpoints[first_chunk + larger(start, 0) / CHUNK];
        UNROLL for (int k = 0; k < 2; k++)
            checkpoint[k] = load<4>(row + checkpoint_column(slice, channel + k), within<CHANNELS>(channel + k));
    };
    auto fetch = [&](int start) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Token token(sequence, start + Own::row(pass), length);
            next[pass] = {token.read(x, col), token.read(z, col, HAS_Z), token.read(raw_dt, col), token.read(d_out, col),
                          token.position(positions)};
        }
        fetch_slice(start, 0);
    };

    int last = (smaller(first + span, length) - 1) / CHUNK * CHUNK;
    memory.d_bias[threadIdx.x] = memory.d_skip[threadIdx.x] = {};
    fetch(last);
    NO_UNROLL for (int start = last; start >= first; start -= CHUNK) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Inputs in = next[pass];
            Quad<float> bias = load<4>(memory.bias + Own::col());
            Steps<4> steps;
            float dt[4], dy[4], dt_slope[4], gate_slope[4];
            each_of_four([&](int i) {
                float biased = with_bias(in.raw_dt[i], bias[i], in.position);
                float d = in.position < 0 ? 0.f : in.d_out[i], open = sigmoid(in.z[i]);
                dt[i] = softplus(biased), dt_slope[i] = sigmoid(biased);
                steps.of[i] = Step::of(dt[i], in.x[i], in.position);
                dy[i] = HAS_Z ? d * open * in.z[i] : d;
                gate_slope[i] = fmaf(dy[i], 1.f - open, d * open);
            });
            *reinterpret_cast<Steps<4>*>(memory.steps[Own::row(pass)] + Own::col()) = steps;
            store(memory.dy[Own::row(pass)] + Own::col(), dy);
            memory.x[pass][threadIdx.x] = in.x, memory.z[pass][threadIdx.x] = in.z;
            memory.dt[pass][threadIdx.x].set(dt);
            memory.dt_slope[pass][threadIdx.x].set(dt_slope);
            memory.gate_slope[pass][threadIdx.x].set(gate_slope);
        }

        NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
            if (slice > 0) fetch_slice(start, slice);
            UNROLL for (int by = 0; by < 4; by++) {
                auto& to = memory.keys[KeySpot::row(0)][by][KeySpot::col() / 4 ^ by % 2 * 4];
                store<4>(to.items, {keys[by], keys[1 ^ by], keys[2 ^ by], keys[3 ^ by]});
            }
            float state[2][4];
            UNROLL for (int k = 0; k < 2; k++) copy(state[k], checkpoint[k]), twist(state[k]);
            __syncthreads();
            undo_chunk(memory, slice, state, carried[slice]);
            // Only now are there registers for the next chunk's inputs.
            if (slice == SLICES - 1) fetch(start - CHUNK);
            __syncthreads();

            float d_keys[4] = {};
            UNROLL for (int warp = 0; warp < WARPS; warp++) {
                Quad<float> of_warp = load<4>(memory.d_key(warp, KeySpot::row(0), KeySpot::col()));
                each_of_four([&](int i) { d_keys[i] += of_warp[i]; });
            }
            Token token(sequence, start + KeySpot::row(0), length);
            if (token.inside) store(token.in(key_partials) + (strip * SLICES + slice) * 2 * SLICE + KeySpot::col(), d_keys);
        }

        float d_bias[4], d_skip[4];
        copy(d_bias, memory.d_bias[threadIdx.x]), copy(d_skip, memory.d_skip[threadIdx.x]);
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            int row = Own::row(pass);
            Quad<T> input = memory.x[pass][threadIdx.x], gate = memory.z[pass][threadIdx.x];
            Quad<float> dt = memory.dt[pass][threadIdx.x], dt_slope = memory.dt_slope[pass][threadIdx.x];
            Quad<float> gate_slope = memory.gate_slope[pass][threadIdx.x];
            Quad<float> dy = load<4>(memory.dy[row] + Own::col()), through = load<4>(memory.skip + Own::col());
            Quad<float> y = memory.y.quad(row), d_written = memory.d_written.quad(row), d_elapsed = memory.d_elapsed.quad(row);
            float d_input[4], d_gate[4], d_biased[4], result[4];
            each_of_four([&](int i) {
                result[i] = gated_output(y[i], through[i], input[i], gate[i]);
                d_input[i] = fmaf(d_written[i], dt[i], dy[i] * through[i]);
                d_gate[i] = fmaf(through[i], input[i], y[i]) * gate_slope[i];
                d_biased[i] = fmaf(d_written[i], input[i], d_elapsed[i] * LN_2) * dt_slope[i];
                d_bias[i] += d_biased[i];
                d_skip[i] = fmaf(dy[i], input[i], d_skip[i]);
            });
            Token token(sequence, start + row, length);
            if (out) token.write(out, col, result);
            token.write(dx, col, d_input);
            if (HAS_Z) token.write(dz, col, d_gate);
            token.write(d_raw_dt, col, d_biased);
        }
        memory.d_bias[threadIdx.x].set(d_bias), memory.d_skip[threadIdx.x].set(d_skip);
    }

    NO_UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int k = 0; k < 2; k++) {
            Carried& own = carried[slice];
            float d_a_log[4];
            each_of_four([&](int i) { d_a_log[i] = own.d_rates[k][i] * own.rates[k][i] * LN_2; });
            twist(d_a_log), twist(own.d_state[k]);
            int state_col = slice * SLICE + 4 * state_quad();
            store_state(partials[part], channel + k, state_col, d_a_log);
            store_state(d_initial[sequence], channel + k, state_col, own.d_state[k], d_initial && segment == 0);
        }
    }

    __syncthreads();
    if (Own::row(0) < 2) {
        const Quad<float>* parts = Own::row(0) ? memory.d_skip : memory.d_bias;
        float sum[4] = {};
        UNROLL for (int row = 0; row < Own::DOWN; row++)
            each_of_four([&](int i) { sum[i] += parts[(row * STRIP + Own::col()) / 4][i]; });
        store_quad<CHANNELS>(partials[part] + CHANNELS * (STATE + Own::row(0)), col, sum);
    }
}

LAUNCH(THREADS, sizeof(SharedStorage))
