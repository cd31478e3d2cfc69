// A key or a query, spread over a warp: lane l holds pairs l, l + 32 and so on.
// Checkpoints may store a pair's two columns apart; everywhere else they are neighbours.
#pragma once
#include "mamba3/mamba3.cuh"

constexpr int PIECES = ceil_div(STATE / 2, 32), TURNING = ceil_div(ANGLES, 32);

inline int pair_of(int piece) { return 32 * piece + lane_id(); }
inline bool exists(int piece) { return 32 * piece + 32 <= STATE / 2 || pair_of(piece) < STATE / 2; }
inline bool turns(int piece) { return 32 * piece + 32 <= ANGLES || pair_of(piece) < ANGLES; }
inline int stored_column(int piece, int half) { return MIMO ? pair_of(piece) + half * STATE / 2 : 2 * pair_of(piece) + half; }

// Pairs beyond the end load as zero and are never stored.
struct Key {
    Pair pairs[PIECES] = {};

    Pair& operator[](int piece) { return pairs[piece]; }
    Pair operator[](int piece) const { return pairs[piece]; }

    template <class Value> static Key make(Value value) {
        Key key;
        repeat<PIECES>([&](int i) { key[i] = exists(i) ? value(i) : Pair{}; });
        return key;
    }

    template <class E> static Key from(const E* row, bool present = true) {
        return make([&](int i) {
            auto both = load<2>(row + 2 * pair_of(i), present);
            return Pair{both[0], both[1]};
        });
    }

    template <class E> void to(E* row) const {
        repeat<PIECES>([&](int i) {
            if (exists(i)) store<2>(row + 2 * pair_of(i), {pairs[i].re, pairs[i].im});
        });
    }

    static Key from_state(const Pair* row) {
        return make([&](int i) { return row[pair_of(i)]; });
    }

    void to_state(Pair* row) const {
        repeat<PIECES>([&](int i) {
            if (exists(i)) row[pair_of(i)] = pairs[i];
        });
    }

    // In the checkpoints' order of columns.
    template <class E> static Key from_stored(const E* row) {
        return make([&](int i) { return Pair{widen(row[stored_column(i, 0)]), widen(row[stored_column(i, 1)])}; });
    }

    template <class E> void to_stored(E* row) const {
        repeat<PIECES>([&](int i) {
            if (!exists(i)) return;
            row[stored_column(i, 0)] = narrow<E>(pairs[i].re);
            row[stored_column(i, 1)] = narrow<E>(pairs[i].im);
        });
    }

    Key operator+(const Key& other) const {
        return make([&](int i) { return pairs[i] + other[i]; });
    }

    // Column by column.
    Key operator*(const Key& other) const {
        return make([&](int i) { return Pair{pairs[i].re * other[i].re, pairs[i].im * other[i].im}; });
    }

    Key operator*(float by) const {
        return make([&](int i) { return pairs[i] * by; });
    }

    void add(const Key& other, float times) {
        repeat<PIECES>([&](int i) { pairs[i].add(other[i], times); });
    }

    template <bool BACK = false> Key rotated(const Pair (&by)[TURNING]) const {
        Key key = *this;
        repeat<TURNING>([&](int i) { key[i] = turns(i) ? key[i] * (BACK ? by[i].conjugate() : by[i]) : key[i]; });
        return key;
    }
};

// This lane's part of the product.
inline float dot(const Key& a, const Key& b, float sum = 0.f) {
    repeat<PIECES>([&](int i) { sum = dot(a[i], b[i], sum); });
    return sum;
}

inline float inverse_rms(const Key& key, float eps) { return rsqrtf(warp_sum(dot(key, key)) * (1.f / STATE) + eps); }

// A token's rotations, from its head's part of the table.
inline void load_turns(Pair (&turn)[TURNING], const Turn* table) {
    repeat<TURNING>([&](int i) {
        auto both = load<2>(table + 2 * pair_of(i), turns(i));
        turn[i] = {both[0], both[1]};
    });
}

// `normed` has the scan's rows, and in each the b of every group and then the c.
inline const T* normed_row(Matrix<T> normed, i64 token, int r, int head, bool query) {
    return normed[token * ROWS + r] + (query * GROUPS + head / (HEADS / GROUPS)) * STATE;
}
