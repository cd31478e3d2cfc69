// One token of each sequence, as its rows of mamba3_scan.cu's products and then mamba3_gate.cu: the same sums in the same
// order. The token joins the pending ones, and only a chunk's last token writes Z. A block takes one head.
// A block's time is mostly latency, so it prefetches for the block that is `wave` later and will run after it.
// Constants: also SLICE, RESIDENT (blocks to an SM), and those of channels.cuh.
#include "mamba3/channels.cuh"
#include "mamba3/head.cuh"

constexpr int SLICES = PIECES / SLICE;

// Small, so that a block fits beside those of the GEMVs before and after it.
struct SharedStorage {
    Shared spare;
    Decays decays;
    KeptStep steps[SPAN];  // of the pending tokens, and then zeros
    alignas(16) T k[RANK][PIECES * TILE], q[RANK][PIECES * TILE], mix[SLICES][RANK][CHUNK];
    alignas(16) T v[RANK][HEAD_STRIPS * TILE], y[RANK][HEAD_STRIPS * TILE];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && STATE <= 128 && RANK == 1 ? RESIDENT : 1)
mamba3_step(Matrix<T> out, Matrix<float> all_z, Matrix<float> all_last, Matrix<float> all_pending, Matrix<T> all_inputs,
            Vector<float> dt_bias, Vector<float> skip, Vector<float> b_gain, Vector<float> c_gain, Vector<float> b_bias,
            Vector<float> c_bias, Vector<float> mimo_x, Vector<float> mimo_z, Vector<float> mimo_o, Vector<float> gain,
            Matrix<int> positions, Vector<int> slots, float eps, float a_floor, int wave) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int sequence = blockIdx.x / HEADS, index = blockIdx.x % HEADS, slot = slot_of(slots, sequence);
    int position = __ldcg(positions[sequence]);
    float status = __ldcg(all_pending[slot] + STATUS_AT + index), in_operands = __ldcg(all_pending[slot] + COUNTS_AT + index);
    int next = smaller(int(blockIdx.x) + wave, int(gridDim.x) - 1), next_slot = slot_of(slots, next / HEADS);
    int next_count = pending_before(__ldcg(positions[next / HEADS]), SOME_PENDING);
    float bias = dt_bias[index], through = skip[index];
    // So that no load waits for those two, they assume that the operands hold the chunk's earlier tokens.
    Head head{index, pending_before(position, SOME_PENDING), all_z[slot], all_pending[slot], last_of(all_last, slot, index), mimo_x};

    Left state[PIECES], keys[PIECES], values;
    auto read_tokens = [&] {
        repeat<PIECES>([&](int n) { keys[n] = head.read_keys(n, head.count); });
        values = head.read_values(0);
    };
    repeat<PIECES>([&](int n) { state[n] = head.read_state(0, n); });
    Phase phase;
    repeat<TURNING>([&](int i) {
        const Pair* turn = head.last->turn + pair_of(i);
        phase.base[i] = turns(i) ? Pair{__ldcg(&turn->re), __ldcg(&turn->im)} : Pair{};
        phase.angle[i] = __ldcg(&head.operands().angles[i][lane_id()]);
    });
    read_tokens();
    if (head.count == 0 || head.count == SPAN - 1) head.prefetch_z();
    KeptStep own_step = head.read_step(threadIdx.x);
    if (next == blockIdx.x + wave)
        Head{next % HEADS, next_count, all_z[next_slot], all_pending[next_slot], last_of(all_last, next_slot, next % HEADS)}.prefetch_step();

    bool in_step = head.count == pending_before(position, status);
    if (!in_step) head.count = 0;
    int count = head.count;
    bool starts_document = position == count, has_operands = count > 0 && in_operands == count;
    repeat<TURNING>([&](int i) { phase.base[i] = renormalize(starts_document ? Pair{} : phase.base[i]); });
    if (threadIdx.x < SPAN) {
        if (!has_operands) own_step = KeptStep::of(head.step(threadIdx.x, bias, a_floor));
        if (!has_operands && threadIdx.x < count) head.operands().steps[threadIdx.x] = own_step;
        memory.steps[threadIdx.x] = own_step;
    }
    __syncthreads();
    if (!has_operands) {
        repeat<TURNING>([&](int i) { phase.angle[i] = 0.f; });
        if (count > 0) head.make_operands(phase, memory.steps, b_bias);
        __syncthreads();
        read_tokens();
    }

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
    int group = head.group();
    float own_rates[TURNING], x[ceil_div(HEAD_STRIPS * TILE, WARPGROUP)];
    auto each_x = [&](auto visit) {
        repeat<sizeof(x) / 4>([&](int i) {
            if (int channel = i * WARPGROUP + threadIdx.x; channel < HEAD_STRIPS * TILE) visit(x[i], channel);
        });
    };
    T raw_x[sizeof(x) / 4];  // read with no branch, so that all of these loads go out together
    const T* own_x = inputs + X_AT + index * HEAD_DIM;
    repeat<sizeof(x) / 4>([&](int i) { raw_x[i] = own_x[smaller(i * WARPGROUP + threadIdx.x, HEAD_DIM - 1)]; });
    repeat<MADE>([&](int i) { raw[i] = Key::from_stored(inputs + B_AT + (vector(i) * GROUPS + group) * STATE); });
    repeat<TURNING>([&](int i) { own_rates[i] = turns(i) ? widen(inputs[ANGLE_AT + pair_of(i)]) : 0.f; });
    Channels z = Channels::from(inputs + Z_AT + index * HEAD_DIM);
    float scalars[3] = {widen(inputs[DT_AT + index]), widen(inputs[A_AT + index]), widen(inputs[TRAP_AT + index])};
    each_x([&](float& value, int channel) { value = channel < HEAD_DIM ? widen(raw_x[channel / WARPGROUP]) : 0.f; });
    if (position < 0) return Channels().to(result);

    Step step(scalars[0], scalars[1], scalars[2], bias, a_floor);
    float* kept = head.token(count);
    repeat<TURNING>([&](int i) {
        float rate = turn_rate(own_rates[i]);
        phase.advance(i, rate, step.dt);
        if (warp_id() < WARPS - 1) return;
        head.operands().angles[i][lane_id()] = phase.angle[i];
        if (index == 0 && turns(i)) kept[ANGLE_AT - X_AT + pair_of(i)] = own_rates[i], kept[RATES_AT + pair_of(i)] = rate;
    });
    repeat<MADE>([&](int i) {
        int r = vector(i);
        if (i * WARPS + warp_id() > r) return;
        Key scaled = raw[i] * inverse_rms(raw[i], eps) * gains[i];
        Key unit = Key::make([&](int n) { return rounded<T>(scaled[n]); }), key = phase.key(unit, own_biases[i]);
        T* place = r < RANK ? memory.k[r] : memory.q[r - RANK];
        repeat<PIECES>([&](int n) { store<2>(place + 2 * pair_of(n), {key[n].re, key[n].im}); });
        if (r >= RANK) return;
        head.write_key(count * ROWS + r, key);
        if (r + RANK < ROWS) head.write_key(count * ROWS + r + RANK, Key());
        if (index % (HEADS / GROUPS)) return;
        raw[i].to_stored(kept + B_AT - X_AT + (r * GROUPS + group) * STATE);
        unit.to(kept + NORMED_AT + (r * GROUPS + group) * STATE);
    });
    each_x([&](float value, int channel) {
        repeat<ROWS>([&](int r) {
            T scaled = narrow<T>(r < RANK && channel < HEAD_DIM ? value * head.scale(r, channel) : 0.f);
            head.value(count * ROWS + r, channel) = scaled;
            if (r < RANK) memory.v[r][channel] = scaled;
        });
        if (channel < HEAD_DIM) kept[index * HEAD_DIM + channel] = value;
    });
    if (threadIdx.x == WARPGROUP - 1) {
        repeat<3>([&](int i) { kept[DT_AT - X_AT + i * HEADS + index] = scalars[i]; });
        head.operands().steps[count] = KeptStep::of(step);
    }

    // A token's weight, and that of the token before the chunk, come from the token after it.
    auto weight_before = [&](int j, float earlier_own) {
        if (j == count) return step.previous_weight(earlier_own);
        return fmaf(1.f - memory.steps[j].lambda, memory.steps[j].dt, earlier_own);
    };
    if (warp_id() == WARPS - 2) {  // which has no key to make at rank 1
        float log_decays[2], weights[2];
        repeat<2>([&](int half) {
            int row = 32 * half + lane_id(), j = row / ROWS;
            log_decays[half] = row % ROWS ? 0.f : j == count ? step.log_decay() : memory.steps[j].log_decay;
            weights[half] = j < count ? weight_before(j + 1, memory.steps[j].lambda * memory.steps[j].dt) : 0.f;
        });
        write_decays_by_warp(memory.decays, log_decays, weights, starts_document);
    }
    __syncthreads();

    const Decays& decays = memory.decays;
    repeat<PIECES * RANK>([&](int i) { set_row(keys[i / RANK], count * ROWS + i % RANK, memory.k[i % RANK] + i / RANK * TILE); });
    repeat<SLICES * RANK>([&](int i) {
        int slice = i / RANK, r = i % RANK;
        Column scores;
        repeat<SLICE>([&](int n) { add_av(scores, keys[slice * SLICE + n], memory.q[r] + (slice * SLICE + n) * TILE); });
        repeat<2>([&](int half) {
            int s = Column::row(half);
            float share = s / ROWS < count ? fast_exp2(decays.log2_sum[count * ROWS + r] - decays.log2_sum[s]) * decays.weight[s] : 0.f;
            if (lane_id() % 4 == 0) memory.mix[slice][r][s] = narrow<T>(scores[half] * (s / ROWS == count ? step.own() : share));
        });
    });
    __syncthreads();

    bool ends_chunk = !in_step || count == SPAN - 1;
    auto start = [&](int strip, int n) {
        return starts_document ? Tile{} : head.start(memory.spare, strip, n, weight_before(0, head.last->own));
    };
    NO_UNROLL for (int strip = 0; strip < HEAD_STRIPS; strip++) {
        NO_UNROLL for (int n = 0; n < PIECES && !has_operands; n++) head.operands().state[strip][n][own_band()].write(to_left(start(strip, n)));
        if (strip > 0 || !has_operands) repeat<PIECES>([&](int n) { state[n] = head.read_state(strip, n); });
        if (strip > 0) values = head.read_values(strip);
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
        NO_UNROLL for (int n = 0; n < PIECES; n++) {
            Left all_keys = head.read_keys(n, count + 1);
            Tile next = start(strip, n);
            each([&](Place at) { next[at] *= decays.across(); });
            Head::add_product(next, written, all_keys, memory.spare);
            store(head.carried(strip, n), next);
        }
    }
    __syncthreads();  // also: the old record of the last token has been read

    if (warp_id() == 0) {
        Ranks y;
        repeat<RANK>([&](int r) { y[r] = Channels::from(memory.y[r]); });
        Gate(mimo_z, mimo_o, gain, index).output(y, z, eps).to(result);
        if (lane_id() == 0) head.pending[STATUS_AT + index] = ends_chunk ? NONE_PENDING : SOME_PENDING;
        if (lane_id() == 0) head.pending[COUNTS_AT + index] = ends_chunk ? 0 : count + 1;
    }
    if (!ends_chunk) return;
    each_x([&](float value, int channel) {
        if (channel < HEAD_DIM) head.last->x[channel] = value;
    });
    if (warp_id() > 0) return;
    repeat<RANK>([&](int r) { Key::from(memory.k[r]).to_state(head.last->key[r]); });
    repeat<TURNING>([&](int i) {
        Pair sweep = rotation(phase.angle[i]);
        if (turns(i)) head.last->turn[pair_of(i)] = starts_document ? sweep : phase.base[i] * sweep;
    });
    if (lane_id() == 0) head.last->own = step.own();
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
