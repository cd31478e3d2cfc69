// A warp that walks one chunk for one head, and makes its keys and queries. Needs TEAM: a block is so many warps,
// which take neighbouring heads of one group.
#pragma once
#include "mamba3/key.cuh"

constexpr int TEAMS = HEADS / TEAM;
constexpr int TEAM_SUMS = 2 * RANK * STATE + ANGLES;  // a token's gradients that heads share: normed b, normed c, rates

struct Head {
    int chunk = blockIdx.x / TEAMS, index = blockIdx.x % TEAMS * TEAM + warp_id();
    i64 place = i64(chunk) * HEADS + index;
    Key b_bias[RANK], c_bias[RANK];

    Head(Vector<float> b_biases, Vector<float> c_biases) {
        repeat<RANK>([&](int r) {
            b_bias[r] = Key::from_stored(b_biases + (index * RANK + r) * STATE);
            c_bias[r] = Key::from_stored(c_biases + (index * RANK + r) * STATE);
        });
    }

    // Before their rotation.
    void load_keys(Key (&keys)[RANK], Key (&queries)[RANK], const T* normed) const {
        const T* group = normed + index / (HEADS / GROUPS) * STATE;
        repeat<RANK>([&](int r) {
            keys[r] = Key::from(group + r * GROUPS * STATE) + b_bias[r];
            queries[r] = Key::from(group + (KEYS + r * GROUPS) * STATE) + c_bias[r];
        });
    }

    T* row(Matrix<T> rows, i64 token, int r) const { return rows[token * ROWS + r] + index * STATE; }
};

// A lane's rotations: one that the chunk or the document began with, and the angle turned since.
struct Compass {
    Pair base[TURNING];
    float angle[TURNING] = {};

    explicit Compass(const Pair* phases) {
        repeat<TURNING>([&](int i) { base[i] = turns(i) ? phases[pair_of(i)] : Pair{}; });
    }

    void advance(const float* rates, float dt, bool starts_document) {
        repeat<TURNING>([&](int i) {
            if (starts_document) base[i] = {1.f, 0.f}, angle[i] = 0.f;
            if (turns(i)) angle[i] = wrap(fmaf(rates[pair_of(i)], dt, angle[i]));
        });
    }

    void read(Pair (&turn)[TURNING]) const {
        repeat<TURNING>([&](int i) { turn[i] = base[i] * rotation(angle[i]); });
    }
};
