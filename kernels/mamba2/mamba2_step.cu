// One token of each sequence, as one row of ssd/ssd_forward.cu's products: the same sums in the same order.
// The token joins the pending tokens, and only the chunk's last token writes S. A block takes a strip of one token.
//
// To verify drafts, a sequence has LENGTH tokens, and each block takes those before its own from the inputs. None of
// several tokens may be the first of its document or the last of its chunk.
#include "mamba2/pending_tiles.cuh"
#include "mamba2/step_size.cuh"

struct SharedStorage {
    Shared keys;  // for the fold
    Decays decays;
    float skip, terms[ADDENDS];  // that the earlier tokens add to this one's log-decay
    alignas(16) T b[LENGTH][STATE_TILES * TILE], c[STATE_TILES * TILE], x[LENGTH][TILE], mix[CHUNK];
};

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && STATE <= 128 ? 4 : 1)
mamba2_step(Matrix<T> y, Matrix<float> states, Matrix<float> all_pending, Matrix<T> x, Matrix<T> b, Matrix<T> c, Matrix<T> raw_dt,
            Vector<float> dt_bias, Vector<float> a_log, Vector<float> skip, Matrix<int> positions, Vector<int> slots,
            float dt_min, float dt_max) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int row = blockIdx.x / STRIPS, sequence = row / LENGTH, drafts = row % LENGTH;  // that come before this token
    int strip = blockIdx.x % STRIPS, head = strip / HEAD_STRIPS, group = strip / GROUP_STRIPS;
    int first_x = first_channel(strip), channels = strip_width(strip), own = threadIdx.x % CHUNK;
    int slot = slot_of(slots, sequence);
    PendingTokens pending{all_pending[slot]};

    // All that earlier passes left is in registers before this token's inputs exist.
    Left state[STATE_TILES], keys[STATE_TILES];
    UNROLL for (int n = 0; n < STATE_TILES; n++) state[n] = packed(states, slot, strip, n).rounded().read(has_band(strip) ? TILE : 0);
    int position = __ldcg(positions[sequence] + drafts), t = position < 0 ? drafts : pending_before(position), stored = t - drafts;
    float dt = own < stored ? __ldcg(pending.dt(head) + own) : 0.f;
    float bias = dt_bias[head], rate = -expf(a_log[head]), through = skip[head];
    UNROLL for (int n = 0; n < STATE_TILES; n++) keys[n] = pending.read_keys(group, n, stored);
    Left inputs = pending.read_inputs(strip, stored);

    auto log_decay = [&](int token, float size) { return position - t + token == 0 ? 0.f : size * rate; };
    auto sum_earlier_decays = [&] {
        float terms[ADDENDS], sum = running_sum(log_decay(own, dt) * LOG2_E, 0, terms);
        UNROLL for (int i = 0; i < ADDENDS; i++)
            if (threadIdx.x == t) memory.terms[i] = terms[i];
        if (threadIdx.x < CHUNK) memory.decays.log2_sum[own] = sum, memory.decays.weight[own] = dt;
    };
    if (LENGTH == 1) sum_earlier_decays();
    if (threadIdx.x == 0) memory.skip = through;
    wait_for_inputs();

    T raw = raw_dt[row][head];
    if (own >= stored && own < t) dt = step_size(widen(raw_dt[row - t + own][head]) + bias, dt_min, dt_max);
    UNROLL for (int back = 0; back < LENGTH; back++) {  // from this token to the sequence's first in this pass
        int from = row - smaller(back, drafts);
        bool keeps = back == 0 && position >= 0;
        T input = own < channels ? x[from][first_x + own] : T{};
        UNROLL for (int first = 0; first < STATE_TILES * TILE; first += WARPGROUP) {
            int n = first + threadIdx.x % WARPGROUP;
            T key = n < STATE ? b[from][group * STATE + n] : T{}, query = back == 0 && n < STATE ? c[row][group * STATE + n] : T{};
            if (n >= STATE_TILES * TILE) continue;
            memory.b[back][n] = key;
            if (back == 0) memory.c[n] = query;
            if (keeps && strip % GROUP_STRIPS == 0) pending.key(t, group, n) = key;
        }
        if (threadIdx.x < CHUNK) memory.x[back][own] = input;
        if (keeps && threadIdx.x < smaller(TILE, ceil_div(channels, BAND) * BAND)) pending.input(t, strip, own) = input;
    }
    if (LENGTH > 1) sum_earlier_decays();
    __syncthreads();

    const Decays& decays = memory.decays;
    float size = step_size(widen(raw) + bias, dt_min, dt_max), sum = log_decay(t, size) * LOG2_E;
    UNROLL for (float term : memory.terms) sum += term;
    if (threadIdx.x == 0 && strip % HEAD_STRIPS == 0 && position >= 0) pending.dt(head)[t] = size;
    float share[2], weight[2];  // as Decays has them
    UNROLL for (int i = 0; i < 2; i++) {
        int s = Column::row(i);
        float earlier = fast_exp2(sum - decays.log2_sum[s]), earlier_weight = decays.weight[s];
        share[i] = s < t ? earlier : float(s == t), weight[i] = s == t ? size : earlier_weight;
    }
    NO_UNROLL for (int back = 0; back <= drafts; back++) {
        set_column(inputs, t - back, memory.x[back]);
        UNROLL for (int n = 0; n < STATE_TILES; n++) set_row(keys[n], t - back, memory.b[back] + n * TILE);
    }
    UNROLL for (int n = 0; n < STATE_TILES; n++)
        if (position == 0) state[n] = {};  // a new document: the old state may hold anything
    T result[2];
    UNROLL for (int first = 0; first < STATE_TILES; first += SLICE) {
        Column scores, out;
        UNROLL for (int n = first; n < first + SLICE; n++) {
            add_av(scores, keys[n], memory.c + n * TILE);
            add_av(out, state[n], memory.c + n * TILE);
        }
        if (first > 0) __syncthreads();
        UNROLL for (int i = 0; i < 2; i++) {
            if (lane_id() % 4 == 0) memory.mix[Column::row(i)] = narrow<T>(scores[i] * share[i] * weight[i]);
            out[i] *= fast_exp2(sum);
        }
        __syncthreads();
        add_av(out, inputs, memory.mix);
        UNROLL for (int i = 0; i < 2; i++) {
            float value = fmaf(first == 0 ? memory.skip : 0.f, widen(memory.x[0][Column::row(i)]), out[i]);
            result[i] = narrow<T>(first == 0 ? value : value + widen(result[i]));
        }
    }
    UNROLL for (int i = 0; i < 2; i++)
        if (lane_id() % 4 == 0 && Column::row(i) < channels) y[row][first_x + Column::row(i)] = result[i];

    if (position != 0 && t != CHUNK - 1) return;
    if (own == t) dt = size;
    write_decays(memory.decays, log_decay(own, dt), dt, false);
    __syncthreads();
    Left written = decays_to_end(inputs, decays);
    UNROLL for (int n = 0; n < STATE_TILES; n++) {
        Tile next = {};
        if (position != 0) {
            __syncthreads();
            store(memory.keys, keys[n]);
            tiles_ready();
            next = load_carried<true>(states, slot, strip, n);
            start_advance(next, written, memory.keys, decays), finish(next);
        }
        store_carried<true>(states, slot, strip, n, next);
    }
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
