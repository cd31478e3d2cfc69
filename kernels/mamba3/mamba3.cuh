// Mamba-3; mamba_rt/backends/interface/mamba3.py has the formulas. To the chunked scan a token is ROWS rows: one for each rank, then
// zeros. Its input counts with the weight `own` for the token itself, and with `weight` for all later ones.
//
// Constants: T, HEADS, HEAD_DIM, GROUPS, STATE, RANK, ROWS, ANGLES, MIMO, HEAVY_TAIL.
#pragma once
#include "ssd/decays.cuh"

constexpr int SPAN = CHUNK / ROWS;  // tokens in a chunk
constexpr int HEAD_STRIPS = ceil_div(HEAD_DIM, 64), STRIPS = HEADS * HEAD_STRIPS;  // a strip is 64 channels of one head

// Where each input starts in a token's row of `inputs`.
constexpr int CHANNELS = HEADS * HEAD_DIM, KEYS = RANK * GROUPS;
constexpr int Z_AT = 0, X_AT = CHANNELS, B_AT = 2 * CHANNELS, C_AT = B_AT + KEYS * STATE, DT_AT = C_AT + KEYS * STATE;
constexpr int A_AT = DT_AT + HEADS, TRAP_AT = A_AT + HEADS, ANGLE_AT = TRAP_AT + HEADS;

// Two columns that rotate together, or a rotation: a complex number.
struct Pair {
    float re, im;

    Pair operator+(Pair o) const { return {re + o.re, im + o.im}; }
    Pair operator*(float by) const { return {re * by, im * by}; }
    Pair operator*(Pair o) const { return {fmaf(re, o.re, -im * o.im), fmaf(re, o.im, im * o.re)}; }
    Pair conjugate() const { return {re, -im}; }
    void add(Pair o, float times) { re = fmaf(o.re, times, re), im = fmaf(o.im, times, im); }
};

inline float dot(Pair a, Pair b, float sum) { return fmaf(a.re, b.re, fmaf(a.im, b.im, sum)); }

// The gradient of the angle by which `value` was rotated.
inline float torque(Pair value, Pair gradient) { return fmaf(value.re, gradient.im, -value.im * gradient.re); }

// Angles are counted in whole turns, so that wrapping them is exact.
constexpr float TURN = 6.283185307179586f;  // in radians, which the gradients of angles are per
inline float wrap(float turns) { return turns - rintf(turns); }
inline float turn_rate(float angle) { return 0.5f * tanhf(angle); }

inline Pair rotation(float wrapped) { return {fast_cos(TURN * wrapped), fast_sin(TURN * wrapped)}; }

// The table of rotations has a row for each token: TURN_WIDTH values for each head, the cosine and sine of each pair.
template <class E> struct Finer { using Type = f16; };
template <> struct Finer<f32> { using Type = f32; };
using Turn = Finer<T>::Type;
constexpr int TURN_WIDTH = ceil_div(2 * ANGLES, 8) * 8;

// Keeps a carried rotation from drifting off the unit circle. Zeros mean no rotation.
inline Pair renormalize(Pair turn) {
    float square = dot(turn, turn, 0.f);
    return square > 0.f ? turn * rsqrtf(square) : Pair{1.f, 0.f};
}

// What the state holds of a head's last token.
struct Last {
    Pair key[RANK][STATE / 2];
    float x[HEAD_DIM];
    Pair turn[ANGLES];
    float own;
};

inline Last* last_of(Matrix<float> state, int slot, int head) {
    return state ? reinterpret_cast<Last*>(state[slot]) + head : nullptr;
}

// Zeros if `from` is null.
inline void copy_last(Last* to, const Last* from) {
    for (int i = threadIdx.x; i < sizeof(Last) / sizeof(float); i += blockDim.x)
        reinterpret_cast<float*>(to)[i] = from ? reinterpret_cast<const float*>(from)[i] : 0.f;
}

inline bool is_last(const int* positions, int t, int length) {
    return positions[t] >= 0 && (t + 1 == length || positions[t + 1] < 0);
}

// The tokens of a chunk. `index` counts the chunks of the whole batch.
struct Span {
    int sequence, start, count;
    i64 first_token;

    Span(int index, int length) {
        int chunks = ceil_div(length, SPAN);
        sequence = index / chunks, start = index % chunks * SPAN, count = smaller(SPAN, length - start);
        first_token = i64(sequence) * length + start;
    }
};

// One token's scalars for one head. Padding, whose row is null, takes no step.
struct Step {
    float biased = 0.f, dt = 0.f, lambda = 0.f, rate = 0.f, rate_slope = 0.f;

    Step() = default;

    Step(float raw_dt, float a, float trap, float dt_bias, float a_floor) {
        float below = fast_reciprocal(1.f - fminf(a, 0.f));
        biased = raw_dt + dt_bias;
        dt = softplus(biased), lambda = sigmoid(trap);
        rate = fmaxf(HEAVY_TAIL ? below + fmaxf(a, 0.f) : softplus(a), a_floor);
        rate_slope = rate == a_floor ? 0.f : HEAVY_TAIL ? below * below : sigmoid(a);
    }

    Step(const T* inputs, int head, float dt_bias, float a_floor) {
        if (inputs) *this = {widen(inputs[DT_AT + head]), widen(inputs[A_AT + head]), widen(inputs[TRAP_AT + head]), dt_bias, a_floor};
    }

    float log_decay() const { return -dt * rate; }
    float decay() const { return fast_exp(log_decay()); }
    float own() const { return lambda * dt; }
    float previous_weight(float previous_own) const { return fmaf(1.f - lambda, dt, previous_own); }
};

// A row's token within its chunk, and how many tokens of its document lie before and after it there.
struct alignas(4) Reach {
    u8 token, before, after;
};

// The scalars of one chunk and head, row by row.
struct Steps {
    Decays decays;
    float own[CHUNK], dt[CHUNK];
    Reach reach[CHUNK];

    bool starts_document(int row) const { return decays.document[row] != (row ? decays.document[row - 1] : 0); }
    bool reaches_end(int row) const { return decays.document[row] == decays.document[CHUNK - 1]; }
};

// The terms of the torque on a strip's state at a chunk's start, summed over each warp's rows. A pair has two.
struct StateTorques {
    float terms[4][ceil_div(2 * ANGLES, 64) * 64];
};

// Sums each of COUNT values over LANES neighbouring lanes. Lane l gets the total of value l % COUNT.
template <int LANES, int COUNT> inline float scatter_sums(float (&values)[COUNT]) {
    UNROLL for (int kept = COUNT / 2; kept > 0; kept /= 2) {
        bool upper = lane_id() & kept;
        UNROLL for (int i = 0; i < COUNT / 2; i++) {
            if (i >= kept) continue;
            float given = shuffle_xor(upper ? values[i] : values[i + kept], kept);
            values[i] = (upper ? values[i + kept] : values[i]) + given;
        }
    }
    UNROLL for (int gap = COUNT; gap < LANES; gap *= 2) values[0] += shuffle_xor(values[0], gap);
    return values[0];
}

template <int COUNT, class Visit> inline void repeat(Visit visit) {
    UNROLL for (int i = 0; i < COUNT; i++) visit(i);
}
