// Takes the gradients of the keys, the queries and `mix` back through the rotation, from a chunk's end to its start.
// A token's turn moves every later angle of its document. Those of this chunk are counted here; `torques` gets what
// the chunk owes to earlier ones. The block adds up what its heads share in a row of `team_sums` for each token.
// The chunk's row of `partials` is the gradients of b_bias, c_bias and skip.
#include "mamba3/head.cuh"

constexpr int THREADS = 32 * TEAM, AHEAD = 4;

struct Memory {
    float shares[TEAM][TEAM_SUMS + TEAM_SUMS % 2];
};

inline void add_shares(T* sums, const Memory& memory) {
    __syncthreads();
    for (int col = 2 * threadIdx.x; col < TEAM_SUMS; col += 2 * THREADS) {
        float sum[2] = {};
        repeat<TEAM>([&](int warp) {
            auto share = load<2>(memory.shares[warp] + col);
            sum[0] += share[0], sum[1] += share[1];
        });
        store(sums + col, sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
mamba3_keys_backward(Matrix<T> team_sums, Vector<Pace> d_paces, Vector<float> torques, Matrix<float> partials,
                     Matrix<float> d_initial, Matrix<float> d_final, Matrix<T> dq, Matrix<T> dk, Matrix<float> d_mix,
                     Matrix<T> normed, Matrix<float> rates, Vector<Pace> paces, Vector<Pair> phases, Vector<float> b_bias,
                     Vector<float> c_bias, Matrix<int> all_positions, int length) {
    Memory& memory = shared_memory<Memory>();
    Head head(b_bias, c_bias);
    Span span(head.chunk, length);
    const int* positions = all_positions[span.sequence];
    Last *d_old = last_of(d_initial, span.sequence, head.index), *d_last = last_of(d_final, span.sequence, head.index);
    float* share = memory.shares[warp_id()];
    auto compass_at = [&](int last) {
        Compass compass(phases + head.place * ANGLES);
        _Pragma("unroll 8") for (int i = 0; i <= last; i++)
            compass.advance(rates[span.first_token + i], paces[head.place * SPAN + i].dt, positions[span.start + i] == 0);
        return compass;
    };
    wait_for_inputs();

    Compass compass = compass_at(span.count - 1);
    Key d_b_bias[RANK], d_c_bias[RANK];
    float d_angle[TURNING] = {}, d_skip = 0.f;
    for (int i = span.count - 1; i >= 0; i--) {
        i64 token = span.first_token + i;
        int t = span.start + i;
        if (i >= AHEAD && lane_id() * 32 < STATE * sizeof(T)) repeat<RANK>([&](int r) {
            prefetch(head.row(dq, token - AHEAD, r) + lane_id() * 32 / sizeof(T));
            prefetch(head.row(dk, token - AHEAD + 1, r) + lane_id() * 32 / sizeof(T));
        });
        Key keys[RANK], queries[RANK], d_keys[RANK], d_queries[RANK];
        repeat<RANK>([&](int r) {
            d_queries[r] = Key::from(head.row(dq, token, r));
            d_keys[r] = Key::from(head.row(dk, token + 1, r), t + 1 < length);
        });
        head.load_keys(keys, queries, normed[token]);
        Pace pace = paces[head.place * SPAN + i];
        Pair turn[TURNING];
        compass.read(turn);
        if (d_last && is_last(positions, t, length)) {
            repeat<RANK>([&](int r) { d_keys[r] = d_keys[r] + Key::from_state(d_last->key[r]); });
            repeat<TURNING>([&](int j) { d_angle[j] += turns(j) ? torque(turn[j], d_last->turn[pair_of(j)]) : 0.f; });
        }

        repeat<RANK>([&](int r) {
            d_keys[r] = d_keys[r].rotated<true>(turn), d_queries[r] = d_queries[r].rotated<true>(turn);
            repeat<TURNING>([&](int j) {
                d_angle[j] += torque(keys[r][j], d_keys[r][j]) + torque(queries[r][j], d_queries[r][j]);
            });
        });

        float d_pace[2] = {};  // this lane's part of the gradients of dt and own
        repeat<RANK>([&](int r) {
            Key seen;
            repeat<RANK>([&](int s) {
                float d = d_mix[token][(head.index * RANK + r) * RANK + s];
                seen.add(keys[s], d);
                d_keys[s].add(queries[r], d * pace.own);
                if (r == s) d_skip += d;
            });
            d_queries[r].add(seen, pace.own);
            d_pace[1] = dot(queries[r], seen, d_pace[1]);
        });

        __syncthreads();  // the last token's shares have been read
        repeat<RANK>([&](int r) {
            d_b_bias[r] = d_b_bias[r] + d_keys[r], d_c_bias[r] = d_c_bias[r] + d_queries[r];
            d_keys[r].to(share + r * STATE), d_queries[r].to(share + (RANK + r) * STATE);
        });
        repeat<TURNING>([&](int j) {
            if (!turns(j)) return;
            share[2 * RANK * STATE + pair_of(j)] = d_angle[j] * pace.dt;
            d_pace[0] = fmaf(d_angle[j] * TURN, rates[token][pair_of(j)], d_pace[0]);
        });
        float total = scatter_sums<32>(d_pace);
        if (lane_id() < 2) (lane_id() ? d_paces[head.place * SPAN + i].own : d_paces[head.place * SPAN + i].dt) = total;

        if (positions[t] == 0) {
            repeat<TURNING>([&](int j) { d_angle[j] = 0.f; });
            compass = compass_at(i - 1);
        } else {
            compass.advance(rates[token], -pace.dt, false);
        }
        add_shares(team_sums[token * TEAMS + blockIdx.x % TEAMS], memory);
    }

    repeat<TURNING>([&](int j) {
        if (turns(j)) torques[head.place * ANGLES + pair_of(j)] = d_angle[j];
    });
    repeat<RANK>([&](int r) {
        d_b_bias[r].to_stored(partials[head.chunk] + (head.index * RANK + r) * STATE);
        d_c_bias[r].to_stored(partials[head.chunk] + ((HEADS + head.index) * RANK + r) * STATE);
        if (d_old && span.start == 0) Key::from(head.row(dk, span.first_token, r)).to_state(d_old->key[r]);
    });
    if (lane_id() == 0) partials[head.chunk][2 * HEADS * RANK * STATE + head.index] = d_skip;
}

LAUNCH(THREADS, sizeof(Memory))
