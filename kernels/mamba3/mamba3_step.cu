// One token of each sequence, as its rows of mamba3_scan.cu's products and then mamba3_gate.cu: the same sums in the same
// order. The token joins the pending ones, and only a chunk's last token writes Z. A block takes one head.
//
// The pending tokens' keys are made again at every step, from what the heads share, as that moves far fewer bytes than
// keeping them. All of that is done before this token's inputs exist. Constants: also SLICE, and those of channels.cuh.
#include "lib/tile.cuh"
#include "mamba3/channels.cuh"
#include "mamba3/key.cuh"
#include "mamba3/pending.cuh"

constexpr int SLICES = PIECES / SLICE, WARPS = 4;  // a piece of a Key is a tile of the state
constexpr bool KEEPS_16BIT = sizeof(T) == 2;

struct SharedStorage {
    Shared k[PIECES], last_k;
    Decays decays;
    float dt[SPAN + 1], lambda[SPAN + 1], rates[SPAN][TURNING * 32];
    alignas(16) T q[RANK][PIECES * TILE], v[RANK][HEAD_STRIPS * TILE], mix[SLICES][RANK][CHUNK], y[RANK][HEAD_STRIPS * TILE];

    T* key(int row, int piece) { return k[piece].at(row, 2 * lane_id()); }

    Key read_key(int row) {
        return Key::make([&](int n) { return Pair{load<2>(key(row, n))[0], load<2>(key(row, n))[1]}; });
    }

    void write_key(int row, const Key& made) {
        repeat<PIECES>([&](int n) { store<2>(key(row, n), {made[n].re, made[n].im}); });
    }
};

template <class E> inline Pair rounded(Pair pair) { return {widen(narrow<E>(pair.re)), widen(narrow<E>(pair.im))}; }

// One head's part of a sequence's state.
struct Head {
    int index, count;  // of the pending tokens
    float *z, *pending;
    Last* last;
    Vector<float> mimo_x;

    const float* token(int j) const { return pending + j * PENDING_WIDTH; }
    float scale(int r, int channel) const { return MIMO ? mimo_x[(index * RANK + r) * HEAD_DIM + channel] : 1.f; }

    Step step(int j, float dt_bias, float a_floor) const {
        const float* inputs = token(j) - X_AT + index;
        return j < count ? Step(__ldcg(inputs + DT_AT), __ldcg(inputs + A_AT), __ldcg(inputs + TRAP_AT), dt_bias, a_floor) : Step();
    }

    // A tile of the pending tokens' normed b, with the scan's rows.
    Left normed(int n) const {
        Tile tile = {};
        each([&](Place at) {
            int j = at.row / ROWS, r = at.row % ROWS, col = n * TILE + at.col;
            if (at.index % 2 || j >= count || r >= RANK || col >= STATE) return;
            float2 pair = __ldcg((const float2*)(token(j) + NORMED_AT + (r * GROUPS + index / (HEADS / GROUPS)) * STATE + col));
            tile[at] = pair.x, tile.values[at.index + 1] = pair.y;
        });
        return to_left(tile);
    }

    // A strip of the values, with a column for each of the scan's rows. x_of(token, channel) is read for tokens in a range.
    template <class X> Tile values(int strip, int first, int end, X x_of) const {
        Tile tile = {};
        each([&](Place at) {
            int j = at.col / ROWS, r = at.col % ROWS, channel = strip * TILE + at.row;
            if (j >= first && j < end && r < RANK && channel < HEAD_DIM) tile[at] = x_of(j, channel) * scale(r, channel);
        });
        return tile;
    }

    Left pending_values(int strip) const {
        return to_left(values(strip, 0, count, [&](int j, int channel) { return __ldcg(token(j) + index * HEAD_DIM + channel); }));
    }

    Window<float> carried(int strip, int n) const {
        return {z + i64(index * HEAD_DIM + strip * TILE) * STATE + n * TILE, STATE, HEAD_DIM - strip * TILE, STATE - n * TILE};
    }

    // A tile of the chunk's S: Z, and the token before the chunk with the weight that the chunk's first token gives it.
    Tile start(SharedStorage& memory, int strip, int n, float weight) const {
        __syncthreads();
        store(memory.last_k, make_left([&](Place at) {
            int r = at.row - (TILE - ROWS), col = n * TILE + at.col;
            return r >= 0 && r < RANK && col < STATE ? reinterpret_cast<const float*>(last->key[r])[col] : 0.f;
        }));
        tiles_ready();
        Left v = to_left(values(strip, SPAN - 1, SPAN, [&](int, int channel) { return last->x[channel]; }));
        Tile state = {};
        add(state, carried(strip, n));
        add_ab(state, make_left([&](Place at) { return v[at] * weight; }), memory.last_k);
        return state;
    }

    // Calls move(a thread's four words of S, their place in the 16-bit copy).
    template <class Move> void each_quad(Left (&state)[PIECES], int strip, Move move) const {
        uint4* copy = reinterpret_cast<uint4*>(pending + STATE_16BIT_AT) + (index * HEAD_STRIPS + strip) * PIECES * 4 * WARPGROUP;
        if constexpr (KEEPS_16BIT) repeat<4 * PIECES>([&](int i) { move(state[i / 4].words + i % 4 * 4, copy + i * WARPGROUP + threadIdx.x); });
    }

    void read_16bit(Left (&state)[PIECES], int strip) const {
        each_quad(state, strip, [](u32* words, uint4* place) {
            uint4 quad = __ldcg(place);
            words[0] = quad.x, words[1] = quad.y, words[2] = quad.z, words[3] = quad.w;
        });
    }
};

// The angles since the chunk's start, and the rotation there. Lane l holds the pairs l, l + 32 and so on.
struct Phase {
    Pair base[TURNING];
    float angle[TURNING] = {};

    void advance(int i, float rate, float dt) { angle[i] = wrap(fmaf(rate, dt, angle[i])); }

    // Adds the bias to normed b or c and rotates it, with the roundings of the table of rotations.
    Key key(const Key& normed, const Key& bias) const {
        Pair turn[TURNING];
        repeat<TURNING>([&](int i) { turn[i] = rounded<Turn>(base[i] * rotation(angle[i])); });
        return (normed + bias).rotated(turn);
    }
};

// Turns the pending tokens' normed b into their keys, in place. The warps take turns, and each follows all of the angles.
inline void make_pending_keys(SharedStorage& memory, Phase& phase, const Key (&biases)[RANK], int count) {
    _Pragma("unroll 2") for (int first = 0; first < count; first += WARPS) {
        Phase own = phase;
        repeat<WARPS>([&](int j) {
            repeat<TURNING>([&](int i) {
                phase.advance(i, memory.rates[first + j][pair_of(i)], memory.dt[first + j]);
                if (j == warp_id()) own.angle[i] = phase.angle[i];
            });
        });
        int row = (first + warp_id()) * ROWS;
        if (first + warp_id() < count) repeat<RANK>([&](int r) { memory.write_key(row + r, own.key(memory.read_key(row + r), biases[r])); });
    }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && STATE <= 128 && RANK == 1 ? 3 : 1)
mamba3_step(Matrix<T> out, Matrix<float> all_z, Matrix<float> all_last, Matrix<float> all_pending, Matrix<T> all_inputs,
            Vector<float> dt_bias, Vector<float> skip, Vector<float> b_gain, Vector<float> c_gain, Vector<float> b_bias,
            Vector<float> c_bias, Vector<float> mimo_x, Vector<float> mimo_z, Vector<float> mimo_o, Vector<float> gain,
            Matrix<int> positions, Vector<int> slots, float eps, float a_floor) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int sequence = blockIdx.x / HEADS, index = blockIdx.x % HEADS, slot = slot_of(slots, sequence);
    int position = __ldcg(positions[sequence]), row = threadIdx.x % CHUNK, own_token = row / ROWS;
    float status = __ldcg(all_pending[slot] + STATUS_AT + index), bias = dt_bias[index], through = skip[index];
    // So that no load waits for the status, they assume that the chunk's earlier tokens are pending.
    Head head{index, pending_before(position, SOME_PENDING), all_z[slot], all_pending[slot], last_of(all_last, slot, index), mimo_x};

    Left state[PIECES], normed[PIECES];
    head.read_16bit(state, 0);
    repeat<PIECES>([&](int n) { normed[n] = head.normed(n); });
    Left values = head.pending_values(0);
    float rates[SPAN / WARPS][TURNING];
    repeat<SPAN / WARPS * TURNING>([&](int i) {
        int j = i / TURNING * WARPS + warp_id();
        rates[i / TURNING][i % TURNING] = j < head.count && turns(i % TURNING) ? __ldcg(head.token(j) + RATES_AT + pair_of(i % TURNING)) : 0.f;
    });
    Step own_step = head.step(own_token, bias, a_floor);
    Phase phase;
    repeat<TURNING>([&](int i) {
        const Pair* turn = head.last->turn + pair_of(i);
        phase.base[i] = turns(i) ? Pair{__ldcg(&turn->re), __ldcg(&turn->im)} : Pair{};
    });
    Key biases[RANK];
    repeat<RANK>([&](int r) { biases[r] = Key::from_stored(b_bias + (index * RANK + r) * STATE); });

    bool in_step = head.count == pending_before(position, status);
    if (!in_step) {
        head.count = 0, own_step = {}, values = {};
        repeat<PIECES>([&](int n) { normed[n] = {}; });
    }
    int count = head.count;
    bool starts_document = position == count, has_16bit = KEEPS_16BIT && count > 0 && status == WITH_16BIT;
    repeat<TURNING>([&](int i) { phase.base[i] = renormalize(starts_document ? Pair{} : phase.base[i]); });
    repeat<PIECES>([&](int n) { store(memory.k[n], normed[n]); });
    repeat<SPAN / WARPS * TURNING>([&](int i) { memory.rates[i / TURNING * WARPS + warp_id()][pair_of(i % TURNING)] = rates[i / TURNING][i % TURNING]; });
    if (threadIdx.x == own_token * ROWS) memory.dt[own_token] = own_step.dt, memory.lambda[own_token] = own_step.lambda;
    __syncthreads();
    make_pending_keys(memory, phase, biases, count);

    // Each warp makes this token's keys and queries in turn.
    constexpr int MADE = ceil_div(2 * RANK, WARPS);
    auto vector = [&](int i) { return smaller(i * WARPS + warp_id(), 2 * RANK - 1); };
    Key gains[MADE], own_biases[MADE], raw[MADE];
    repeat<MADE>([&](int i) {
        gains[i] = Key::from_stored(vector(i) < RANK ? b_gain.data : c_gain.data);
        own_biases[i] = Key::from_stored((vector(i) < RANK ? b_bias : c_bias) + (index * RANK + vector(i) % RANK) * STATE);
    });
    wait_for_inputs();

    const T* inputs = all_inputs[sequence];
    T* result = out[sequence] + index * HEAD_DIM;
    int group = index / (HEADS / GROUPS);
    float own_rates[TURNING], x[ceil_div(HEAD_STRIPS * TILE, WARPGROUP)];
    auto each_x = [&](auto visit) {
        repeat<sizeof(x) / 4>([&](int i) {
            if (int channel = i * WARPGROUP + threadIdx.x; channel < HEAD_STRIPS * TILE) visit(x[i], channel);
        });
    };
    repeat<MADE>([&](int i) { raw[i] = Key::from_stored(inputs + B_AT + (vector(i) * GROUPS + group) * STATE); });
    repeat<TURNING>([&](int i) { own_rates[i] = turns(i) ? widen(inputs[ANGLE_AT + pair_of(i)]) : 0.f; });
    each_x([&](float& value, int channel) { value = channel < HEAD_DIM ? widen(inputs[X_AT + index * HEAD_DIM + channel]) : 0.f; });
    Channels z = Channels::from(inputs + Z_AT + index * HEAD_DIM);
    float scalars[3] = {widen(inputs[DT_AT + index]), widen(inputs[A_AT + index]), widen(inputs[TRAP_AT + index])};
    if (position < 0) return Channels().to(result);

    Step step(scalars[0], scalars[1], scalars[2], bias, a_floor);
    float* kept = head.pending + count * PENDING_WIDTH;
    repeat<TURNING>([&](int i) {
        float rate = turn_rate(own_rates[i]);
        phase.advance(i, rate, step.dt);
        if (index == 0 && warp_id() == 0 && turns(i)) kept[ANGLE_AT - X_AT + pair_of(i)] = own_rates[i], kept[RATES_AT + pair_of(i)] = rate;
    });
    repeat<MADE>([&](int i) {
        int r = vector(i);
        if (i * WARPS + warp_id() > r) return;
        Key scaled = raw[i] * inverse_rms(raw[i], eps) * gains[i];
        Key unit = Key::make([&](int n) { return rounded<T>(scaled[n]); }), key = phase.key(unit, own_biases[i]);
        if (r >= RANK) return repeat<PIECES>([&](int n) { store<2>(memory.q[r - RANK] + 2 * pair_of(n), {key[n].re, key[n].im}); });
        memory.write_key(count * ROWS + r, key);
        if (index % (HEADS / GROUPS)) return;
        raw[i].to_stored(kept + B_AT - X_AT + (r * GROUPS + group) * STATE);
        unit.to(kept + NORMED_AT + (r * GROUPS + group) * STATE);
    });
    each_x([&](float value, int channel) {
        repeat<RANK>([&](int r) { memory.v[r][channel] = narrow<T>(channel < HEAD_DIM ? value * head.scale(r, channel) : 0.f); });
        if (channel < HEAD_DIM) kept[index * HEAD_DIM + channel] = value;
    });
    if (threadIdx.x == 0) repeat<3>([&](int i) { kept[DT_AT - X_AT + i * HEADS + index] = scalars[i]; });

    // A token's weight, and that of the token before the chunk, come from the token after it.
    auto weight_before = [&](int j, float earlier_own) {
        return j == count ? step.previous_weight(earlier_own) : fmaf(1.f - memory.lambda[j], memory.dt[j], earlier_own);
    };
    bool leads = row % ROWS == 0;
    float log_decay = !leads ? 0.f : own_token == count ? step.log_decay() : own_step.log_decay();
    float weight = own_token < count ? weight_before(own_token + 1, own_step.own()) : 0.f;
    write_decays(memory.decays, log_decay, weight, row == 0 && starts_document);
    __syncthreads();

    const Decays& decays = memory.decays;
    repeat<SLICES * RANK>([&](int i) {
        int slice = i / RANK, r = i % RANK;
        Column scores;
        repeat<SLICE>([&](int n) { add_av(scores, load_left(memory.k[slice * SLICE + n]), memory.q[r] + (slice * SLICE + n) * TILE); });
        repeat<2>([&](int half) {
            int s = Column::row(half);
            float share = s / ROWS < count ? fast_exp2(decays.log2_sum[count * ROWS + r] - decays.log2_sum[s]) * decays.weight[s] : 0.f;
            if (lane_id() % 4 == 0) memory.mix[slice][r][s] = narrow<T>(scores[half] * (s / ROWS == count ? step.own() : share));
        });
    });
    __syncthreads();

    bool ends_chunk = !in_step || count == SPAN - 1;
    auto start = [&](int strip, int n) { return starts_document ? Tile{} : head.start(memory, strip, n, weight_before(0, head.last->own)); };
    NO_UNROLL for (int strip = 0; strip < HEAD_STRIPS; strip++) {
        if (strip > 0) head.read_16bit(state, strip), values = head.pending_values(strip);
        if (!has_16bit) {
            repeat<PIECES>([&](int n) { state[n] = to_left(start(strip, n)); });
            head.each_quad(state, strip, [](u32* words, uint4* place) { *place = {words[0], words[1], words[2], words[3]}; });
        }
        repeat<RANK>([&](int r) { set_column(values, count * ROWS + r, memory.v[r] + strip * TILE); });
        repeat<RANK>([&](int r) {
            T sums[2];
            repeat<SLICES>([&](int slice) {
                Column y;
                repeat<SLICE>([&](int n) { add_av(y, state[slice * SLICE + n], memory.q[r] + (slice * SLICE + n) * TILE); });
                repeat<2>([&](int half) {
                    float own = (slice == 0 ? through : 0.f) * widen(memory.v[r][strip * TILE + Column::row(half)]);
                    y[half] = fmaf(y[half], decays.from_start[count * ROWS + r], own);
                });
                add_av(y, values, memory.mix[slice][r]);
                repeat<2>([&](int half) { sums[half] = narrow<T>(slice == 0 ? y[half] : y[half] + widen(sums[half])); });
            });
            if (lane_id() % 4 == 0) repeat<2>([&](int half) { memory.y[r][strip * TILE + Column::row(half)] = sums[half]; });
        });

        if (!ends_chunk) continue;
        Left written = make_left([&](Place at) { return values[at] * (decays.weight[at.col] * decays.to_end[at.col]); });
        tiles_ready();
        NO_UNROLL for (int n = 0; n < PIECES; n++) {
            Tile next = start(strip, n);
            each([&](Place at) { next[at] *= decays.across(); });
            add_ab(next, written, memory.k[n]);
            store(head.carried(strip, n), next);
        }
    }
    __syncthreads();  // also: the old record of the last token has been read

    if (warp_id() == 0) {
        Ranks y;
        repeat<RANK>([&](int r) { y[r] = Channels::from(memory.y[r]); });
        Gate(mimo_z, mimo_o, gain, index).output(y, z, eps).to(result);
        if (lane_id() == 0) head.pending[STATUS_AT + index] = ends_chunk ? NONE_PENDING : KEEPS_16BIT ? WITH_16BIT : SOME_PENDING;
    }
    if (!ends_chunk) return;
    each_x([&](float value, int channel) {
        if (channel < HEAD_DIM) head.last->x[channel] = value;
    });
    if (warp_id() > 0) return;
    repeat<RANK>([&](int r) { memory.read_key(count * ROWS + r).to_state(head.last->key[r]); });
    repeat<TURNING>([&](int i) {
        Pair sweep = rotation(phase.angle[i]);
        if (turns(i)) head.last->turn[pair_of(i)] = starts_document ? sweep : phase.base[i] * sweep;
    });
    if (lane_id() == 0) head.last->own = step.own();
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
