// One head's channels, spread over LANES neighbouring lanes, VEC at a time. Needs LANES, VEC and NORM.
#pragma once
#include "mamba3/mamba3.cuh"

constexpr int JOB_THREADS = 128, BUNDLES = ceil_div(HEAD_DIM, LANES * VEC);

template <class Visit> inline void each_channel(Visit visit) { repeat<BUNDLES * VEC>(visit); }

// Channels beyond the head's end load as zero and are never stored.
struct Channels {
    float values[BUNDLES * VEC] = {};

    static int column(int bundle) { return (bundle * LANES + threadIdx.x % LANES) * VEC; }
    static bool inside(int bundle) { return HEAD_DIM == BUNDLES * LANES * VEC || column(bundle) < HEAD_DIM; }

    float& operator[](int i) { return values[i]; }
    float operator[](int i) const { return values[i]; }

    template <class Value> static Channels make(Value value) {
        Channels made;
        each_channel([&](int i) { made[i] = value(i); });
        return made;
    }

    template <class E> static Channels from(const E* row, bool present = true) {
        Channels made;
        repeat<BUNDLES>([&](int bundle) {
            auto packed = load<VEC>(row + column(bundle), present && inside(bundle));
            repeat<VEC>([&](int i) { made[bundle * VEC + i] = packed[i]; });
        });
        return made;
    }

    template <class E> void to(E* row) const {
        repeat<BUNDLES>([&](int bundle) {
            float part[VEC];
            repeat<VEC>([&](int i) { part[i] = values[bundle * VEC + i]; });
            if (inside(bundle)) store(row + column(bundle), part);
        });
    }

    Channels operator*(const Channels& other) const {
        return make([&](int i) { return values[i] * other[i]; });
    }

    Channels operator*(float by) const {
        return make([&](int i) { return values[i] * by; });
    }

    void add(const Channels& a, const Channels& b) {
        each_channel([&](int i) { values[i] = fmaf(a[i], b[i], values[i]); });
    }

    void add(const Channels& a, float times) {
        each_channel([&](int i) { values[i] = fmaf(a[i], times, values[i]); });
    }
};

// This lane's part of the product.
inline float dot(const Channels& a, const Channels& b) {
    float sum = 0.f;
    each_channel([&](int i) { sum = fmaf(a[i], b[i], sum); });
    return sum;
}

inline float mean_product(const Channels& a, const Channels& b) { return warp_sum<LANES>(dot(a, b)) * (1.f / HEAD_DIM); }
inline float inverse_rms(const Channels& y, float eps) { return rsqrtf(mean_product(y, y) + eps); }

// One head's part of mimo_x, mimo_z or mimo_o, or of its gradient.
struct Ranks {
    Channels of[RANK];

    Ranks() = default;
    Ranks(Vector<float> weights, int head) {
        auto ones = Channels::make([](int) { return 1.f; });
        repeat<RANK>([&](int r) { of[r] = MIMO ? Channels::from(weights + (head * RANK + r) * HEAD_DIM) : ones; });
    }

    Channels& operator[](int r) { return of[r]; }
    const Channels& operator[](int r) const { return of[r]; }

    void to(float* row, int head) const {
        repeat<RANK>([&](int r) { of[r].to(row + (head * RANK + r) * HEAD_DIM); });
    }
};

// The head and the `share` tokens that this thread's lanes work on. So that warps stay whole, lanes with nothing
// to do repeat the last token, and must not store.
struct Job {
    int head = global_thread() / LANES % HEADS, part = global_thread() / LANES / HEADS, column = head * HEAD_DIM;
    int tokens, share;

    Job(int tokens, int share) : tokens(tokens), share(share) {}
    bool real(int i) const { return part * share + i < tokens; }
    int token(int i) const { return smaller(part * share + i, tokens - 1); }
    T* row(Matrix<T> rows, i64 token, int r) const { return rows[token * ROWS + r] + column; }
};

// The weights that take a head from the scan's output to the mixer's.
struct Gate {
    Ranks mimo_z, mimo_o;
    Channels gain;

    Gate(Vector<float> z, Vector<float> o, Vector<float> gains, int head)
        : mimo_z(z, head), mimo_o(o, head), gain(Channels::from(gains + head * HEAD_DIM, NORM)) {}

    Channels output(const Ranks& y, const Channels& z, float eps) const {
        Channels out;
        repeat<RANK>([&](int r) {
            auto opened = Channels::make([&](int i) { return silu(z[i] * mimo_z[r][i]); });
            out.add((NORM ? y[r] * inverse_rms(y[r], eps) * gain : y[r]) * opened, mimo_o[r]);
        });
        return out;
    }
};
