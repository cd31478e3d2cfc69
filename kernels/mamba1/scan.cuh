// Mamba-1's selective scan. For each channel, with S a vector of STATE values:
//
//     dt = softplus(raw_dt + dt_bias)     S = exp2(dt rate) S + dt x b     out = (S . c + skip x) silu(z)
//
// Time is walked in order with S in registers, and every kernel uses the functions below, so no cut changes a bit.
// Four lanes share a slice of S, a quad of neighbouring values each; a wider state takes its slices in turn.
//
// Constants: T, CHANNELS, STATE, HAS_Z, and ALIGNED, which promises that every quad of every tensor is whole and aligned.
#pragma once
#include "lib/common.cuh"

constexpr int THREADS = 128;
constexpr int STRIP = 64, STRIPS = ceil_div(CHANNELS, STRIP);  // channels for each block
constexpr int SLICE = 16, SLICES = ceil_div(STATE, SLICE);
constexpr int CHUNK = 16;  // tokens from one checkpoint to the next

// ---- quads ----

template <class E> using Quad = Packed<E, 4>;

template <class Visit> inline void each_of_four(Visit visit) {
    UNROLL for (int i = 0; i < 4; i++) visit(i);
}

// Whether a column of channels, or of the state, exists. Only a partial strip or slice has any that do not.
template <int WIDTH> inline bool within(int col) { return WIDTH % (WIDTH == CHANNELS ? STRIP : SLICE) == 0 || col < WIDTH; }

// Four values from column `col` of a row of WIDTH, with zeros beyond its end, or throughout if not `present`.
template <int WIDTH, class E> inline Quad<E> load_quad(const E* row, int col, bool present = true) {
    if constexpr (ALIGNED) {
        return load<4>(row + col, present && within<WIDTH>(col));
    } else {
        float values[4];
        each_of_four([&](int i) { values[i] = present && col + i < WIDTH ? widen(row[col + i]) : 0.f; });
        Quad<E> quad;
        quad.set(values);
        return quad;
    }
}

template <int WIDTH, class E> inline void store_quad(E* row, int col, const float (&values)[4], bool present = true) {
    if constexpr (ALIGNED) {
        if (present && within<WIDTH>(col)) store(row + col, values);
    } else {
        each_of_four([&](int i) {
            if (present && col + i < WIDTH) row[col + i] = narrow<E>(values[i]);
        });
    }
}

template <class E> inline void copy(float (&to)[4], Quad<E> from) {
    each_of_four([&](int i) { to[i] = from[i]; });
}

// A channel's quad in a row of (CHANNELS, STATE) values.
inline Quad<float> load_state(const float* row, int channel, int col, bool present = true) {
    return load_quad<STATE>(row + channel * STATE, col, present && within<CHANNELS>(channel));
}

inline void store_state(float* row, int channel, int col, const float (&values)[4], bool present = true) {
    present = present && within<CHANNELS>(channel);
    if constexpr (!ALIGNED) store_quad<STATE>(row + channel * STATE, col, values, present);
    else if (present && within<STATE>(col)) store(row + u32(channel * STATE + col), values);  // one offset keeps the store whole
}

// ---- the recurrence ----

// A dt that forgets everything, for the first token of a document. It is finite, so that it can be multiplied by zero.
constexpr float FOREVER = 1e30f;

inline void load_rates(float (&rates)[4], Matrix<float> a_log, int channel, int col) {
    Quad<float> logs = load_state(a_log.data, channel, col);
    each_of_four([&](int i) { rates[i] = fminf(-expf(logs[i]) * LOG2_E, -1000.f / FOREVER); });
}

// Padding gets minus infinity, so a step of zero and no slope. A plain choice would be compiled to a branch.
inline float with_bias(float raw_dt, float bias, int position) {
    return raw_dt + bias + __uint_as_float(position >> 31 & __float_as_uint(-infinity()));
}

// What one token does to one channel.
struct Step {
    float elapsed, written;

    static Step of(float dt, float x, int position) { return {position == 0 ? FOREVER : dt, dt * x}; }

    float decay(float rate) const { return fast_exp2(elapsed * rate); }

    template <class E> void advance(float (&state)[4], const float (&rates)[4], Quad<E> b) const {
        each_of_four([&](int i) { state[i] = fmaf(decay(rates[i]), state[i], written * b[i]); });
    }
};

// The steps of COUNT neighbouring channels, which one instruction moves.
template <int COUNT> struct alignas(smaller(16, COUNT * sizeof(Step))) Steps {
    Step of[COUNT];
};

template <class E> inline float dot(const float (&a)[4], Quad<E> b) {
    return fmaf(a[3], b[3], fmaf(a[2], b[2], fmaf(a[1], b[1], a[0] * b[0])));
}

inline float gate_of(float z) { return HAS_Z ? silu(z) : 1.f; }
inline float gated_output(float y, float skip, float x, float z) { return fmaf(skip, x, y) * gate_of(z); }

// ---- the kernels that walk time ----
//
// They take a tile of tokens at a time, in three phases with shared memory between them: what is done once for each
// channel and token before the recurrence, the recurrence, and what is done after it.

// A token of a sequence. Beyond the sequence's ends it is padding that reads the nearest token's rows, which spares
// every load a branch.
struct Token {
    int sequence, t, row;
    bool inside;

    Token(int sequence, int wanted, int length)
        : sequence(sequence), t(larger(0, smaller(wanted, length - 1))), row(sequence * length + t), inside(t == wanted) {}

    template <class E> E* in(Matrix<E> rows) const {
        return reinterpret_cast<E*>(reinterpret_cast<char*>(rows.data) + u64(u32(row)) * u32(rows.stride * sizeof(E)));
    }

    int position(Matrix<int> positions) const { return inside ? positions[sequence][t] : -1; }
    Quad<T> read(Matrix<T> rows, int col, bool present = true) const { return load_quad<CHANNELS>(in(rows), col, present); }
    void write(Matrix<T> rows, int col, const float (&values)[4]) const { store_quad<CHANNELS>(in(rows), col, values, inside); }
};

// A thread's place in the first and last phases: a quad of a tile that is WIDTH wide, in every DOWN-th row.
template <int WIDTH> struct Spot {
    static constexpr int DOWN = THREADS * 4 / WIDTH;

    static int row(int pass) { return pass * DOWN + threadIdx.x / (WIDTH / 4); }
    static int col() { return threadIdx.x % (WIDTH / 4) * 4; }
};

// A thread's place in the recurrence. Bits 1 and 2 of the lane choose the quad of the state, and the others the channels:
// shared memory serves a wide load in half the time if lanes agree with their neighbours at a distance of one, or of two.
inline int state_quad() { return lane_id() / 2 % 4; }
inline int channel_group() { return threadIdx.x / 8 * 2 + threadIdx.x % 2; }

// The sums of `low` and of `high` over two lanes GAP apart. The lower lane gets the first, and the upper the second.
template <int GAP> inline float trade(float low, float high) {
    bool upper = lane_id() & GAP;
    return (upper ? high : low) + shuffle_xor(upper ? low : high, GAP);
}

// Sums four tokens' values over the lanes of a slice, which lie GAP apart, in the order of warp_sum<4>. The lane with
// quad i of the state gets token i.
template <int GAP = 2> inline float sum_over_slice(const float (&values)[4]) {
    return trade<GAP>(trade<2 * GAP>(values[0], values[2]), trade<2 * GAP>(values[1], values[3]));
}

// A sum over the state for each token and channel of a tile.
template <int TOKENS, int WIDTH> struct alignas(16) StateSums {
    float values[TOKENS][WIDTH + WIDTH / 8];  // padded, so that four tokens fall in different banks

    // Takes a thread's terms for its OWN channels and four tokens.
    template <int OWN> void add(int token, int slice, const float (&terms)[OWN][4]) {
        float sums[OWN], *to = values[token + state_quad()] + channel_group() * OWN;
        UNROLL for (int k = 0; k < OWN; k++) {
            sums[k] = sum_over_slice(terms[k]);
            if (SLICES > 1 && slice > 0) sums[k] += to[k];
        }
        store(to, sums);
    }

    Quad<float> quad(int token) const { return load<4>(values[token] + Spot<WIDTH>::col()); }
};

// A thread's quad of a token's keys: a slice of b, and then the same slice of c.
using KeySpot = Spot<2 * SLICE>;

inline Quad<T> load_keys(Matrix<T> b, Matrix<T> c, Token token, int slice) {
    return load_quad<STATE>(KeySpot::col() < SLICE ? token.in(b) : token.in(c), slice * SLICE + KeySpot::col() % SLICE);
}

// Where a thread's quad of a channel's state lies in a checkpoint.
inline int checkpoint_column(int slice, int channel) { return (slice * STRIPS * STRIP + channel) * SLICE + 4 * state_quad(); }
