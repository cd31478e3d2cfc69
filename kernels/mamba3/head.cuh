// One head's part of a slot, as mamba3_step reads and writes it.
#pragma once
#include "mamba3/key.cuh"
#include "mamba3/pending.cuh"
#include "ssd/packed.cuh"

constexpr int WARPS = WARPGROUP / 32;

// What later tokens of its chunk need of a token's Step.
struct alignas(16) KeptStep {
    float dt, lambda, log_decay, unused;

    static KeptStep of(const Step& step) { return {step.dt, step.lambda, step.log_decay(), 0.f}; }
};

// The open chunk as the tiles that a step multiplies. A piece of a Key is one tile of the state's width.
struct StepOperands {
    PackedLeft state[HEAD_STRIPS][PIECES][TILE_BANDS];  // the chunk's S, rounded
    PackedLeft keys[PIECES][TILE_BANDS];                // with the scan's rows
    PackedLeft values[HEAD_STRIPS][TILE_BANDS];         // with a column for each of those rows
    float angles[TURNING][32];                          // since the chunk's start
    KeptStep steps[SPAN];
};

template <class E> inline Pair rounded(Pair pair) { return {widen(narrow<E>(pair.re)), widen(narrow<E>(pair.im))}; }

// The angles since the chunk's start, and the rotation there. Lane l holds the pairs l, l + 32 and so on.
struct Phase {
    Pair base[TURNING];
    float angle[TURNING];

    void advance(int i, float rate, float dt) { angle[i] = wrap(fmaf(rate, dt, angle[i])); }

    // Adds the bias to normed b or c and rotates it, with the roundings of the table of rotations.
    Key key(const Key& normed, const Key& bias) const {
        Pair turn[TURNING];
        repeat<TURNING>([&](int i) { turn[i] = rounded<Turn>(base[i] * rotation(angle[i])); });
        return (normed + bias).rotated(turn);
    }
};

struct Head {
    int index, count;  // of the pending tokens
    float *z, *pending;
    Last* last;
    Vector<float> mimo_x;

    StepOperands& operands() const { return reinterpret_cast<StepOperands*>(pending + OPERANDS_AT)[index]; }
    float* token(int j) const { return pending + j * PENDING_WIDTH; }
    int group() const { return index / (HEADS / GROUPS); }
    float scale(int r, int channel) const { return MIMO ? mimo_x[(index * RANK + r) * HEAD_DIM + channel] : 1.f; }

    Step step(int j, float dt_bias, float a_floor) const {
        const float* inputs = token(j) - X_AT + index;
        return j < count ? Step(__ldcg(inputs + DT_AT), __ldcg(inputs + A_AT), __ldcg(inputs + TRAP_AT), dt_bias, a_floor) : Step();
    }

    KeptStep read_step(int j) const {
        uint4 bits = j < count ? __ldcg(reinterpret_cast<const uint4*>(operands().steps + j)) : uint4{};
        return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), 0.f};
    }

    Left read_state(int strip, int n) const { return operands().state[strip][n][own_band()].read(); }
    Left read_keys(int n, int tokens) const { return operands().keys[n][own_band()].first_rows(tokens * ROWS); }
    Left read_values(int strip) const { return operands().values[strip][own_band()].first_columns(count * ROWS); }

    // Brings into L2 what a step will read. Only a chunk's first and last steps read Z.
    void prefetch_step() const {
        repeat<PIECES>([&](int n) { operands().keys[n][own_band()].prefetch_columns(first_row() < count * ROWS ? TILE : 0); });
        repeat<HEAD_STRIPS>([&](int strip) {
            repeat<PIECES>([&](int n) { operands().state[strip][n][own_band()].prefetch_columns(TILE); });
            operands().values[strip][own_band()].prefetch_columns(count * ROWS);
        });
        if (warp_id() == 0) prefetch_all(operands().angles, sizeof operands().angles + count * sizeof(KeptStep));
        if (threadIdx.x < ANGLES) prefetch(last->turn + threadIdx.x);
        if (count == 0 || count == SPAN - 1) prefetch_z();
    }

    void prefetch_z() const {
        auto each_line = [](const float* start, int count) {
            NO_UNROLL for (int i = threadIdx.x * 32; i < count; i += WARPGROUP * 32) prefetch(start + i);
        };
        each_line(reinterpret_cast<const float*>(last), sizeof(Last) / sizeof(float));
        each_line(z + i64(index) * HEAD_DIM * STATE, HEAD_DIM * STATE);
    }

    void write_key(int row, const Key& key) const {
        repeat<PIECES>([&](int n) { store<2>(&operands().keys[n][row / BAND].at(row % BAND, 2 * lane_id()), {key[n].re, key[n].im}); });
    }

    T& value(int row, int channel) const { return operands().values[channel / TILE][channel % TILE / BAND].at(channel % BAND, row); }

    // Makes the operands' keys and values from the pending tokens, which take `steps`, and moves `phase` past them.
    // The warps take the tokens in turn, and each follows all of the angles.
    void make_operands(Phase& phase, const KeptStep* steps, Vector<float> b_bias) const {
        NO_UNROLL for (int strip = 0; strip < HEAD_STRIPS; strip++) {
            auto x_of = [&](int j, int channel) { return __ldcg(token(j) + index * HEAD_DIM + channel); };
            operands().values[strip][own_band()].write(values(strip, 0, count, x_of));
        }
        constexpr int TURNS = ROWS == 1 ? 4 : 1, AHEAD = smaller(TURNS * WARPS, SPAN);  // whose loads go out together
        NO_UNROLL for (int first = 0; first < count; first += AHEAD) {
            float rates[AHEAD][TURNING];
            Key normed[TURNS][ROWS];
            repeat<AHEAD * TURNING>([&](int k) {
                int j = first + k / TURNING, i = k % TURNING;
                rates[k / TURNING][i] = j < count && turns(i) ? __ldcg(token(j) + RATES_AT + pair_of(i)) : 0.f;
            });
            repeat<TURNS * RANK>([&](int k) {
                int j = first + k / RANK * WARPS + warp_id(), r = k % RANK;
                const float* row = token(j) + NORMED_AT + (r * GROUPS + group()) * STATE;
                normed[k / RANK][r] = Key::make([&](int n) {
                    float2 pair = j < count ? __ldcg((const float2*)row + pair_of(n)) : float2{};
                    return Pair{pair.x, pair.y};
                });
            });
            repeat<TURNS>([&](int turn) {
                Phase own = phase;
                repeat<smaller(WARPS, SPAN) * TURNING>([&](int k) {
                    int j = turn * WARPS + k / TURNING, i = k % TURNING;
                    phase.advance(i, rates[j][i], steps[first + j].dt);
                    if (k / TURNING == warp_id()) own.angle[i] = phase.angle[i];
                });
                int j = first + turn * WARPS + warp_id();
                if (j < count) repeat<ROWS>([&](int r) {
                    write_key(j * ROWS + r, r < RANK ? own.key(normed[turn][r], Key::from_stored(b_bias + (index * RANK + r) * STATE)) : Key());
                });
            });
        }
    }

    Window<float> carried(int strip, int n) const {
        return {z + i64(index * HEAD_DIM + strip * TILE) * STATE + n * TILE, STATE, HEAD_DIM - strip * TILE, STATE - n * TILE};
    }

    // A tile of the chunk's S: Z, and the token before the chunk with the weight that the chunk's first token gives it.
    Tile start(Shared& spare, int strip, int n, float weight) const {
        Tile state = {};
        add(state, carried(strip, n));
        Left v = values(strip, SPAN - 1, SPAN, [&](int, int channel) { return last->x[channel]; });
        Left k = make_left([&](Place at) {
            int r = at.row - (TILE - ROWS), col = n * TILE + at.col;
            return r >= 0 && r < RANK && col < STATE ? reinterpret_cast<const float*>(last->key[r])[col] : 0.f;
        });
        add_product(state, make_left([&](Place at) { return v[at] * weight; }), k, spare);
        return state;
    }

    static void add_product(Tile& sum, const Left& a, const Left& b, Shared& spare) {
        __syncthreads();
        store(spare, b);
        tiles_ready();
        add_ab(sum, a, spare);
    }

  private:
    // A strip of the values, with a column for each of the scan's rows. x_of(token, channel) is read for tokens in a range.
    template <class X> Left values(int strip, int first, int end, X x_of) const {
        return make_left([&](Place at) {
            int j = at.col / ROWS, r = at.col % ROWS, channel = strip * TILE + at.row;
            return j >= first && j < end && r < RANK && channel < HEAD_DIM ? x_of(j, channel) * scale(r, channel) : 0.f;
        });
    }
};
