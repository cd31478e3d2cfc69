// One token, from the projection's output to the gated output. A block takes one head of one sequence, so
// `initial` and `final` may be the same tensor. The first warps each make a key or a query; then every warp
// updates BATCH rows of Z at a time; then the first one gates.
//
// Moving Z is nearly all the work. So unless WRITES, a step leaves Z as it was and adds its small update to `deferred`.
// The next step first repeats the EARLIER updates there, and thus has the same bits.
#include "mamba3/channels.cuh"
#include "mamba3/key.cuh"

constexpr int WARPS = 8, BATCH = PIECES <= 2 ? 8 : 4, MADE = ceil_div(2 * RANK, WARPS);
static_assert(LANES == 32);

// Z = decay Z + weight x key^T. It begins as Last does.
struct alignas(16) Update {
    float key[RANK][STATE], x[HEAD_DIM], decay, weight;
    int position;
};

constexpr int UPDATE_WORDS = sizeof(Update) / 4, KNOWN_WORDS = EARLIER * UPDATE_WORDS + RANK * STATE + HEAD_DIM;

struct SharedStorage {
    Update updates[EARLIER + 1];
    alignas(16) float keys[2 * RANK][STATE];  // and then the queries, rotated
    alignas(16) float y[RANK][HEAD_DIM];
    float mix[RANK][RANK];        // the share of each rank's value in each rank's y
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, PIECES > 2 || RANK > 4 ? 1 : RANK > 1 ? 2 : 3)
mamba3_step(Matrix<T> out, Matrix<float> final_z, Matrix<float> final, Matrix<float> initial_z, Matrix<float> initial,
            Matrix<float> deferred, Matrix<T> all_inputs, Vector<float> dt_bias, Vector<float> skip, Vector<float> b_gain,
            Vector<float> c_gain, Vector<float> b_bias, Vector<float> c_bias, Vector<float> mimo_x, Vector<float> mimo_z,
            Vector<float> mimo_o, Vector<float> gain, Matrix<int> positions, Vector<int> slots, float eps, float a_floor) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, column = head * HEAD_DIM, slot = slot_of(slots, sequence);
    const T* inputs = all_inputs[sequence];
    const float* old_z = initial_z[slot] + i64(column) * STATE;
    Last *old = last_of(initial, slot, head), *last = last_of(final, slot, head);
    auto vector = [&](int i) { return smaller(i * WARPS + warp_id(), 2 * RANK - 1); };

    Gate gate(mimo_z, mimo_o, gain, head);
    Ranks scales(mimo_x, head);
    Key gains[MADE], biases[MADE];
    repeat<MADE>([&](int i) {
        gains[i] = Key::from_stored(vector(i) < RANK ? b_gain.data : c_gain.data);
        biases[i] = Key::from_stored((vector(i) < RANK ? b_bias : c_bias) + (head * RANK + vector(i) % RANK) * STATE);
    });
    float bias = dt_bias[head], through = skip[head];

    // The state is read while the projection still runs.
    Key rows[BATCH], raw[MADE];
    float known[ceil_div(KNOWN_WORDS, 32 * WARPS)], angle[TURNING], old_own = __ldcg(&old->own);
    Pair turn[TURNING];
    auto early = [](const Pair* pair) { return Pair{__ldcg(&pair->re), __ldcg(&pair->im)}; };
    auto load_rows = [&](int first) {
        repeat<BATCH>([&](int i) {
            int row = smaller(first + i, HEAD_DIM - 1);
            rows[i] = Key::make([&](int piece) {
                float2 pair = __ldcg(reinterpret_cast<const float2*>(old_z + row * STATE) + pair_of(piece));
                return Pair{pair.x, pair.y};
            });
        });
    };
    auto each_known = [&](auto visit) {
        repeat<sizeof(known) / 4>([&](int i) {
            if (int word = i * 32 * WARPS + threadIdx.x; word < KNOWN_WORDS) visit(known[i], word);
        });
    };
    int position = __ldcg(positions[sequence]);
    load_rows(warp_id() * BATCH);
    each_known([&](float& value, int word) {
        int in_last = word - EARLIER * UPDATE_WORDS;
        value = __ldcg(in_last < 0 ? deferred[blockIdx.x] + word : reinterpret_cast<float*>(old) + in_last);
    });
    repeat<TURNING>([&](int i) { turn[i] = turns(i) ? early(old->turn + pair_of(i)) : Pair{}; });
    wait_for_inputs();

    const T* group = inputs + B_AT + head / (HEADS / GROUPS) * STATE;
    repeat<MADE>([&](int i) { raw[i] = Key::from_stored(group + vector(i) * GROUPS * STATE); });
    repeat<TURNING>([&](int i) { angle[i] = turns(i) ? widen(inputs[ANGLE_AT + pair_of(i)]) : 0.f; });
    Channels x = Channels::from(inputs + X_AT + column), z = Channels::from(inputs + Z_AT + column);
    if (!inputs) __builtin_unreachable();
    Step step(inputs, head, bias, a_floor);
    __syncwarp();  // with this, and with no branch above, all these loads travel together

    repeat<TURNING>([&](int i) {
        turn[i] = renormalize(position == 0 ? Pair{} : turn[i]) * rotation(turn_rate(angle[i]) * step.dt);
    });
    repeat<MADE>([&](int i) {
        if (i * WARPS + warp_id() >= 2 * RANK) return;
        (raw[i] * inverse_rms(raw[i], eps) * gains[i] + biases[i]).rotated(turn).to(memory.keys[vector(i)]);
    });
    Update& own = memory.updates[EARLIER];
    each_known([&](float value, int word) { reinterpret_cast<float*>(memory.updates)[word] = value; });
    if (threadIdx.x == 32 * WARPS - 1)
        own.decay = step.decay(), own.weight = own.decay * step.previous_weight(old_own), own.position = position;
    __syncthreads();

    for (int word = threadIdx.x; !WRITES && word < UPDATE_WORDS; word += 32 * WARPS)
        deferred[blockIdx.x][EARLIER * UPDATE_WORDS + word] = reinterpret_cast<float*>(&own)[word];
    Key queries[RANK];
    repeat<RANK>([&](int r) { queries[r] = Key::from(memory.keys[RANK + r]); });
    for (int first = warp_id() * BATCH; first < HEAD_DIM; first += WARPS * BATCH) {
        if (first >= WARPS * BATCH) load_rows(first);
        NO_UNROLL for (const Update& update : memory.updates) {
            if (update.position == 0) repeat<BATCH>([&](int i) { rows[i] = {}; });
            if (update.position <= 0) continue;
            repeat<BATCH>([&](int i) { rows[i] = rows[i] * update.decay; });
            repeat<RANK>([&](int r) {
                Key key = Key::from(update.key[r]);
                repeat<BATCH>([&](int i) {
                    int row = HEAD_DIM % BATCH ? smaller(first + i, HEAD_DIM - 1) : first + i;
                    float scale = MIMO ? mimo_x[(head * RANK + r) * HEAD_DIM + row] : 1.f;
                    rows[i].add(key, update.weight * update.x[row] * scale);
                });
            });
        }
        repeat<BATCH>([&](int i) {
            if (WRITES && first + i < HEAD_DIM) rows[i].to(final_z[slot] + i64(column + first + i) * STATE);
        });
        repeat<RANK>([&](int r) {
            float sums[BATCH];
            repeat<BATCH>([&](int i) { sums[i] = dot(rows[i], queries[r]); });
            float total = scatter_sums<32>(sums);
            if (lane_id() < BATCH && first + lane_id() < HEAD_DIM) memory.y[r][first + lane_id()] = total;
        });
    }
    Key keys[RANK];
    repeat<RANK>([&](int r) { keys[r] = Key::from(memory.keys[r]); });
    for (int r = warp_id(); r < RANK; r += WARPS) {
        Key query = Key::from(memory.keys[RANK + r]);
        float dots[ROWS] = {};
        repeat<RANK>([&](int s) { dots[s] = dot(query, keys[s]); });
        float share = fmaf(step.own(), scatter_sums<32>(dots), lane_id() == r ? through : 0.f);
        if (lane_id() < RANK) memory.mix[r][lane_id()] = share;
    }
    __syncthreads();  // also: the old record has been read

    if (warp_id() == 0) {
        Ranks y;
        repeat<RANK>([&](int r) {
            y[r] = Channels::from(memory.y[r]);
            repeat<RANK>([&](int s) { y[r].add(x * scales[s], memory.mix[r][s]); });
        });
        gate.output(y, z, eps).to(out[sequence] + column);
    }
    if (position < 0) {
        copy_last(last, old);
    } else if (warp_id() == 1) {
        repeat<RANK>([&](int r) { keys[r].to_state(last->key[r]); });
        repeat<TURNING>([&](int i) {
            if (turns(i)) last->turn[pair_of(i)] = turn[i];
        });
        each([&](int i) {
            if (Channels::inside(i / VEC)) last->x[Channels::column(i / VEC) + i % VEC] = x[i];
        });
        if (lane_id() == 0) last->own = step.own();
    }
}

LAUNCH(32 * WARPS, sizeof(SharedStorage))
