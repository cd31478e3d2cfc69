// Takes the gradients of the keys and queries back through the rotation. A warp walks ROWS chunks of one head backwards.
// A token's turn moves every later angle of its document. Those of its chunk are counted here; `torques` gets what
// the chunk owes to earlier ones. The walk's row of `partials` is the gradients of b_bias and c_bias.
// A block is a TEAM of heads from one group. For each token it adds up what they share in a row of `team_sums`:
// the gradients of normed b, normed c and the rates.
#include "mamba3/key.cuh"

constexpr int THREADS = 32 * TEAM, TEAMS = HEADS / TEAM, SUMS = 2 * RANK * STATE + ANGLES;
constexpr int BATCH = RANK == 1 ? 2 : 1, AHEAD = 2 * BATCH;  // tokens: handled between two barriers, and prefetched

struct SharedStorage {
    float shares[BATCH][TEAM][SUMS + SUMS % 2];
};

inline void add_shares(T* sums, const float (&shares)[TEAM][SUMS + SUMS % 2]) {
    for (int col = 2 * threadIdx.x; col < SUMS; col += 2 * THREADS) {
        float sum[2] = {};
        repeat<TEAM>([&](int warp) {
            auto share = load<2>(shares[warp] + col);
            sum[0] += share[0], sum[1] += share[1];
        });
        store(sums + col, sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RANK * PIECES <= 2 ? 3 : RANK * PIECES <= 8 ? 2 : 1)
mamba3_keys_backward(Matrix<T> team_sums, Vector<float> d_dts, Vector<float> torques, Matrix<float> partials,
                     Matrix<float> d_final, Matrix<T> dq, Matrix<T> dk, Matrix<T> normed, Matrix<Turn> table,
                     Matrix<float> rates, Vector<Steps> steps, Vector<float> b_bias, Vector<float> c_bias,
                     Matrix<int> all_positions, int length, int chunks) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int walk = blockIdx.x / TEAMS, team = blockIdx.x % TEAMS, head = team * TEAM + warp_id();

    // Vector j is the key of rank j, or the query of rank j - RANK.
    auto gradient_of = [&](i64 token, int j) {
        return (j < RANK ? dk : dq)[token * ROWS + j % RANK] + head * HEAD_STRIPS * STATE;
    };
    auto bias_at = [&](int j) { return (head * RANK + j % RANK) * STATE; };
    Key bias[2 * RANK], d_bias[2 * RANK];
    repeat<2 * RANK>([&](int j) { bias[j] = Key::from_stored((j < RANK ? b_bias : c_bias) + bias_at(j)); });
    wait_for_inputs();

    auto foresee = [&](i64 token) {
        constexpr int GAP = SECTOR / sizeof(T);
        if (lane_id() * GAP < STATE) repeat<2 * RANK>([&](int j) { prefetch(gradient_of(token, j) + lane_id() * GAP); });
        if (threadIdx.x * GAP < ROWS * 2 * GROUPS * STATE) prefetch(normed[token * ROWS] + threadIdx.x * GAP);
        if (lane_id() == 0) prefetch(table[token] + head * TURN_WIDTH), prefetch(rates[token]);
    };

    auto take = [&](const Span& span, i64 place, int i, float* d_angle, float* share) {
        const int* positions = all_positions[span.sequence];
        const Last* d_last = last_of(d_final, span.sequence, head);
        i64 token = span.first_token + i;
        if (token >= AHEAD) foresee(token - AHEAD);
        Key plain[2 * RANK], d[2 * RANK];
        repeat<2 * RANK>([&](int j) {
            d[j] = Key::from(gradient_of(token, j));
            for (int strip = 1; strip < HEAD_STRIPS; strip++) d[j] = d[j] + Key::from(gradient_of(token, j) + strip * STATE);
            plain[j] = Key::from(normed_row(normed, token, j % RANK, head, j >= RANK)) + bias[j];
        });
        Pair turn[TURNING];
        load_turns(turn, table[token] + head * TURN_WIDTH);
        float dt = steps[place].dt[i * ROWS], d_dt = 0.f, rate[TURNING];
        repeat<TURNING>([&](int m) { rate[m] = turns(m) ? rates[token][pair_of(m)] : 0.f; });
        bool starts_document = positions[span.start + i] == 0;
        if (d_last && is_last(positions, span.start + i, length)) {
            repeat<RANK>([&](int r) { d[r] = d[r] + Key::from_state(d_last->key[r]); });
            repeat<TURNING>([&](int m) { d_angle[m] += turns(m) ? torque(turn[m], d_last->turn[pair_of(m)]) : 0.f; });
        }

        repeat<2 * RANK>([&](int j) {
            d[j] = d[j].rotated<true>(turn);
            repeat<TURNING>([&](int m) { d_angle[m] += torque(plain[j][m], d[j][m]); });
            d_bias[j] = d_bias[j] + d[j];
            d[j].to(share + j * STATE);
        });
        repeat<TURNING>([&](int m) {
            if (turns(m)) share[2 * RANK * STATE + pair_of(m)] = d_angle[m] * dt;
            d_dt = fmaf(d_angle[m], rate[m], d_dt);
            if (starts_document) d_angle[m] = 0.f;
        });
        d_dt = warp_sum(d_dt) * TURN;
        if (lane_id() == 0) d_dts[place * CHUNK + i * ROWS] = d_dt;
    };

    for (int chunk = smaller((walk + 1) * ROWS, chunks) - 1; chunk >= walk * ROWS; chunk--) {
        Span span(chunk, length);
        i64 place = i64(chunk) * HEADS + head;
        float d_angle[TURNING] = {};
        for (int last = span.count - 1; last >= 0; last -= BATCH) {
            repeat<BATCH>([&](int b) {
                if (last >= b) take(span, place, last - b, d_angle, memory.shares[b][warp_id()]);
            });
            __syncthreads();
            repeat<BATCH>([&](int b) {
                if (last >= b) add_shares(team_sums[(span.first_token + last - b) * TEAMS + team], memory.shares[b]);
            });
            __syncthreads();
        }
        repeat<TURNING>([&](int m) {
            if (turns(m)) torques[place * ANGLES + pair_of(m)] = d_angle[m];
        });
    }
    repeat<2 * RANK>([&](int j) { d_bias[j].to_stored(partials[walk] + j / RANK * HEADS * RANK * STATE + bias_at(j)); });
}

LAUNCH(THREADS, sizeof(SharedStorage))
