// Takes the gradients of the keys and queries back through the rotation. A warp walks ROWS chunks of one head backwards.
// A token's turn moves every later angle of its document. Those of its chunk are counted here; `torques` gets what
// the chunk owes to earlier ones. The walk's row of `partials` is the gradients of b_bias and c_bias.
// A block is a TEAM of heads from one group. For each token it adds up what they share in a row of `team_sums`:
// the gradients of normed b, normed c and the rates.
//
// CARRIED says whether `d_final` is present. Vector j of a token is its key of rank j, or its query of rank j - RANK.
#include "lib/rows.cuh"
#include "mamba3/key.cuh"

constexpr int THREADS = 32 * TEAM, TEAMS = HEADS / TEAM, SUMS = 2 * RANK * STATE + ANGLES, VECTORS = 2 * RANK;
constexpr int BATCH = RANK * PIECES <= 2 ? 4 : 1;  // tokens between two barriers

struct SharedStorage {
    float shares[BATCH][TEAM][SUMS + SUMS % 2];
};

// A lane's part of one token, which is on its way from memory while the warp works on those after it.
struct Token {
    Packed<T, 2> gradients[VECTORS][HEAD_STRIPS][PIECES], normed[VECTORS][TURNING];
    Packed<Turn, 2> turn[TURNING];
    float rate[TURNING];
};

template <class E> inline Pair as_pair(Packed<E, 2> both) { return {both[0], both[1]}; }

inline void add_shares(T* sums, const float (&shares)[TEAM][SUMS + SUMS % 2], int col) {
    float sum[2] = {};
    repeat<TEAM>([&](int warp) {
        auto share = load<2>(shares[warp] + col);
        sum[0] += share[0], sum[1] += share[1];
    });
    store(sums + col, sum);
}

extern "C" __global__ void __launch_bounds__(THREADS, RANK * PIECES * HEAD_STRIPS <= 8 && sizeof(T) == 2 ? 2 : 1)
mamba3_keys_backward(Matrix<T> team_sums, Vector<float> d_dts, Vector<float> torques, Matrix<float> partials,
                     Matrix<float> d_final, Rows<T, STRIPS * STATE> dq, Rows<T, STRIPS * STATE> dk,
                     Rows<T, 2 * GROUPS * STATE> normed, Rows<Turn, HEADS * TURN_WIDTH> table, Matrix<float> rates,
                     Vector<Steps> steps, Vector<float> b_bias, Vector<float> c_bias, Matrix<int> all_positions, int length,
                     int chunks) {
    SharedStorage& memory = shared_memory<SharedStorage>();
    int walk = blockIdx.x / TEAMS, team = blockIdx.x % TEAMS, head = team * TEAM + warp_id();
    auto bias_at = [&](int j) { return (head * RANK + j % RANK) * STATE; };
    Key bias[VECTORS], d_bias[VECTORS];
    repeat<VECTORS>([&](int j) { bias[j] = Key::from_stored((j < RANK ? b_bias : c_bias) + bias_at(j)); });
    wait_for_inputs();

    auto fetch = [&](i64 token, bool present) {
        Token own;
        repeat<VECTORS>([&](int j) {
            const T* row = (j < RANK ? dk : dq)[token * ROWS + j % RANK] + head * HEAD_STRIPS * STATE;
            repeat<HEAD_STRIPS * PIECES>([&](int both) {
                int strip = both / PIECES, i = both % PIECES;
                own.gradients[j][strip][i] = load<2>(row + strip * STATE + 2 * pair_of(i), present && exists(i));
            });
            row = normed_row(normed, token, j % RANK, head, j >= RANK);
            repeat<TURNING>([&](int m) { own.normed[j][m] = load<2>(row + 2 * pair_of(m), present && exists(m)); });
        });
        repeat<TURNING>([&](int m) {
            own.turn[m] = load<2>(table[token] + head * TURN_WIDTH + 2 * pair_of(m), present && turns(m));
            own.rate[m] = load<1>(rates[token] + pair_of(m), present && turns(m))[0];
        });
        return own;
    };

    // Returns this lane's part of dt's gradient. Only a sequence's last token has a `d_last`.
    auto take = [&](const Token& own, float dt, const Last* d_last, float (&d_angle)[TURNING], float* share) {
        Pair turn[TURNING];
        repeat<TURNING>([&](int m) {
            turn[m] = as_pair(own.turn[m]);
            if (d_last && turns(m)) d_angle[m] += torque(turn[m], d_last->turn[pair_of(m)]);
        });
        repeat<VECTORS>([&](int j) {
            auto of_strip = [&](int strip) { return Key::make([&](int i) { return as_pair(own.gradients[j][strip][i]); }); };
            Key d = of_strip(0);
            UNROLL for (int strip = 1; strip < HEAD_STRIPS; strip++) d = d + of_strip(strip);
            if (d_last && j < RANK) d = d + Key::from_state(d_last->key[j]);
            d = d.rotated<true>(turn);
            repeat<TURNING>([&](int m) { d_angle[m] += torque(as_pair(own.normed[j][m]) + bias[j][m], d[m]); });
            d_bias[j] = d_bias[j] + d;
            d.to(share + j * STATE);
        });
        float d_dt = 0.f;
        repeat<TURNING>([&](int m) {
            if (turns(m)) share[VECTORS * STATE + pair_of(m)] = d_angle[m] * dt;
            d_dt = fmaf(d_angle[m], own.rate[m], d_dt);
        });
        return d_dt;
    };

    for (int chunk = smaller((walk + 1) * ROWS, chunks) - 1; chunk >= walk * ROWS; chunk--) {
        Span span(chunk, length);
        i64 place = i64(chunk) * HEADS + head;
        const int* positions = all_positions[span.sequence];
        int first = (span.count - 1) / BATCH * BATCH;
        Token next[BATCH];
        repeat<BATCH>([&](int b) { next[b] = fetch(span.first_token + first + b, first + b < span.count); });
        float d_angle[TURNING] = {};
        NO_UNROLL for (; first >= 0; first -= BATCH) {
            float d_dt[BATCH], dt[BATCH];
            bool opens[BATCH];  // its chunk or its document
            Token now[BATCH];
            repeat<BATCH>([&](int b) {
                now[b] = next[b], next[b] = fetch(span.first_token + larger(first - BATCH, 0) + b, first > 0);
                dt[b] = steps[place].dt[(first + b) * ROWS], opens[b] = steps[place].reach[(first + b) * ROWS].before == 0;
            });
            repeat<BATCH>([&](int back) {
                int b = BATCH - 1 - back, t = span.start + first + b;
                bool ends = CARRIED && t < length && is_last(positions, t, length);
                const Last* d_last = ends ? last_of(d_final, span.sequence, head) : nullptr;
                d_dt[b] = take(now[b], dt[b], d_last, d_angle, memory.shares[b][warp_id()]);
                if (opens[b] && (first + b > 0 || positions[t] == 0)) repeat<TURNING>([&](int m) { d_angle[m] = 0.f; });
            });
            float total = scatter_sums<32>(d_dt) * TURN;
            if (lane_id() < BATCH) d_dts[place * CHUNK + (first + lane_id()) * ROWS] = total;

            __syncthreads();
            constexpr int PAIRS = ceil_div(SUMS, 2);
            for (int i = threadIdx.x; i < smaller(BATCH, span.count - first) * PAIRS; i += THREADS) {
                int b = i / PAIRS;
                add_shares(team_sums[(span.first_token + first + b) * TEAMS + team], memory.shares[b], i % PAIRS * 2);
            }
            __syncthreads();
        }
        repeat<TURNING>([&](int m) {
            if (turns(m)) torques[place * ANGLES + pair_of(m)] = d_angle[m];
        });
    }
    repeat<VECTORS>([&](int j) { d_bias[j].to_stored(partials[walk] + j / RANK * HEADS * RANK * STATE + bias_at(j)); });
}

LAUNCH(THREADS, sizeof(SharedStorage))
