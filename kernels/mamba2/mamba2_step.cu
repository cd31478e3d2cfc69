// One token of each sequence, as one row of ssd/ssd_forward.cu's products: the same sums in the same order.
// The token joins the pending tokens, and only the chunk's last token writes S. A block takes a strip.
#include "mamba2/pending.cuh"
#include "mamba2/step_size.cuh"
#include "ssd/ssd.cuh"

struct SharedStorage {
    Shared keys;  // for the fold
    Decays decays;
    float skip, terms[ADDENDS];  // that the pending tokens add to this one's log-decay
    alignas(16) T b[STATE_TILES * TILE], c[STATE_TILES * TILE], x[TILE], mix[CHUNK];
};

constexpr bool KEEPS_16BIT = sizeof(T) == 2 && ALIGNED;
constexpr float TAG = is_same<T, bf16> ? 1.f : 2.f;

// Calls move(a thread's four words of S, their place in the strip's 16-bit copy).
template <class Move> inline void each_quad(Left (&state)[STATE_TILES], float* pending, int strip, Move move) {
    uint4* state_16bit = reinterpret_cast<uint4*>(pending + STATE_16BIT_AT) + strip * STATE_TILES * 4 * WARPGROUP + threadIdx.x;
    UNROLL for (int i = 0; i < 4 * STATE_TILES; i++) move(state[i / 4].words + i % 4 * 4, state_16bit + i * WARPGROUP);
}

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 && STATE <= 128 ? 3 : 1)
mamba2_step(Matrix<T> y, Matrix<float> states, Matrix<float> all_pending, Matrix<T> x, Matrix<T> b, Matrix<T> c, Matrix<T> raw_dt,
            Vector<float> dt_bias, Vector<float> a_log, Vector<float> skip, Matrix<int> positions, Vector<int> slots,
            float dt_min, float dt_max) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int sequence = blockIdx.x / STRIPS, strip = blockIdx.x % STRIPS, head = strip / HEAD_STRIPS;
    int first_x = first_channel(strip), first_key = strip / GROUP_STRIPS * STATE;
    int channels = strip_width(strip), own = threadIdx.x % CHUNK;
    int slot = slot_of(slots, sequence);
    float* pending = all_pending[slot];

    // All that earlier tokens left is in registers before this token's inputs exist. No load waits for the tag.
    int position = __ldcg(positions[sequence]), t = pending_before(position);
    float dt = own < t ? __ldcg(pending + own * PENDING_WIDTH + PENDING_DT + head) : 0.f;
    float bias = dt_bias[head], rate = -expf(a_log[head]), through = skip[head];
    Left state[STATE_TILES], keys[STATE_TILES];
    bool has_16bit = KEEPS_16BIT && __ldcg(pending + TAGS_AT + strip) == TAG;
    if constexpr (KEEPS_16BIT) {
        each_quad(state, pending, strip, [](u32* words, uint4* place) {
            uint4 quad = __ldcg(place);
            words[0] = quad.x, words[1] = quad.y, words[2] = quad.z, words[3] = quad.w;
        });
    }
    UNROLL for (int n = 0; n < STATE_TILES; n++)
        keys[n] = read_left(Window<float>{pending + PENDING_B + first_key + n * TILE, PENDING_WIDTH, t, tile_width(n)});
    Left inputs = read_left<true>(Window<float>{pending + first_x, PENDING_WIDTH, t, channels});
    if (!has_16bit) {
        UNROLL for (int n = 0; n < STATE_TILES; n++) state[n] = read_left(carried(states, slot, strip, n));
    }
    auto log_decay = [&](int token, float size) { return position - t + token == 0 ? 0.f : size * rate; };
    float terms[ADDENDS], pending_sum = running_sum(log_decay(own, dt) * LOG2_E, 0, terms);
    UNROLL for (int i = 0; i < ADDENDS; i++)
        if (threadIdx.x == t) memory.terms[i] = terms[i];
    if (threadIdx.x < CHUNK) memory.decays.log2_sum[own] = pending_sum, memory.decays.weight[own] = dt;
    if (threadIdx.x == 0) memory.skip = through;
    wait_for_inputs();

    T raw = raw_dt[sequence][head], input = own < channels ? x[sequence][first_x + own] : T{};
    UNROLL for (int first = 0; first < STATE_TILES * TILE; first += WARPGROUP) {
        int n = first + threadIdx.x % WARPGROUP;
        T key = n < STATE ? b[sequence][first_key + n] : T{}, query = n < STATE ? c[sequence][first_key + n] : T{};
        if (n < STATE_TILES * TILE) memory.b[n] = key, memory.c[n] = query;
        if (n < STATE && strip % GROUP_STRIPS == 0 && position >= 0) pending[t * PENDING_WIDTH + PENDING_B + first_key + n] = widen(key);
    }
    if (threadIdx.x < CHUNK) memory.x[own] = input;
    if (threadIdx.x < channels && position >= 0) pending[t * PENDING_WIDTH + first_x + own] = widen(input);
    __syncthreads();

    bool changes = position == 0 || t == CHUNK - 1;
    if (KEEPS_16BIT && !has_16bit && !changes && position > 0)
        each_quad(state, pending, strip, [](u32* words, uint4* place) { *place = {words[0], words[1], words[2], words[3]}; });
    if (threadIdx.x == 0 && position >= 0) pending[TAGS_AT + strip] = KEEPS_16BIT && !changes ? TAG : 0.f;

    const Decays& decays = memory.decays;
    float size = step_size(widen(raw) + bias, dt_min, dt_max), sum = log_decay(t, size) * LOG2_E;
    UNROLL for (float term : memory.terms) sum += term;
    if (threadIdx.x == 0 && strip % HEAD_STRIPS == 0 && position >= 0) pending[t * PENDING_WIDTH + PENDING_DT + head] = size;
    float share[2], weight[2];  // as Decays has them
    UNROLL for (int i = 0; i < 2; i++) {
        int s = Column::row(i);
        float earlier = fast_exp2(sum - decays.log2_sum[s]), earlier_weight = decays.weight[s];
        share[i] = s < t ? earlier : float(s == t), weight[i] = s == t ? size : earlier_weight;
    }
    set_column(inputs, t, memory.x);
    UNROLL for (int n = 0; n < STATE_TILES; n++) {
        set_row(keys[n], t, memory.b + n * TILE);
        if (position == 0) state[n] = {};  // a new document: the old state may hold anything
    }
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
            float value = fmaf(first == 0 ? memory.skip : 0.f, widen(memory.x[Column::row(i)]), out[i]);
            result[i] = narrow<T>(first == 0 ? value : value + widen(result[i]));
        }
    }
    UNROLL for (int i = 0; i < 2; i++)
        if (lane_id() % 4 == 0 && Column::row(i) < channels) y[sequence][first_x + Column::row(i)] = result[i];

    if (!changes) return;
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
            add(next, carried(states, slot, strip, n));
            advance(next, written, memory.keys, decays);
        }
        store(carried(states, slot, strip, n), next);
    }
}

LAUNCH(WARPGROUP, sizeof(SharedStorage))
