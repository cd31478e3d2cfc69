// What every kernel uses: matrices, vector loads, activations and reductions.
// Kernels compile without contraction, so a product and a sum fuse only where fmaf says so,
// and a function gives the same bits in every kernel that calls it.
#pragma once
#include "lib/ptx.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr float LN_2 = 0.6931471805599453f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a > b ? a : b; }

inline float infinity() { return __uint_as_float(0x7f800000u); }
inline int lane_id() { return threadIdx.x % 32; }
inline int warp_id() { return threadIdx.x / 32; }
inline i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Deals the rows of a matrix out to the grid's threads, VEC neighbouring columns to each.
struct Cell {
    i64 row;
    int col;
};

template <int VEC> inline Cell vector_of_thread(int width) {
    return {global_thread() / (width / VEC), int(global_thread() % (width / VEC)) * VEC};
}

// Every tensor argument. An absent one is null; a vector is a matrix of one row.
template <class E> struct Matrix {
    E* data;
    i64 stride;

    E* operator[](i64 row) const { return data + row * stride; }
    explicit operator bool() const { return data != nullptr; }
};

template <class E> struct Vector {
    E* data;
    i64 unused_stride;

    E& operator[](i64 i) const { return data[i]; }
    E* operator+(i64 i) const { return data + i; }
    explicit operator bool() const { return data != nullptr; }
};

// The row of a state that a sequence has. Without `slots` it is the sequence's own number.
// Only the host writes slots, so they may be read before wait_for_inputs.
inline int slot_of(Vector<int> slots, int sequence) { return slots ? __ldg(slots + sequence) : sequence; }

template <class E> inline float widen(E value) {
    if constexpr (sizeof(E) == 4) return value;
    else return unpack<E>(value.bits, 0);
}

template <class E> inline E narrow(float value) {
    if constexpr (sizeof(E) == 4) return value;
    else return {u16(pack<E>(value, 0.f))};
}

// N neighbouring elements as they lie in memory, moved in as few instructions as possible.
template <class E, int N, bool PAIRS = sizeof(E) == 2 && N % 2 == 0> struct alignas(smaller(16, N * sizeof(E))) Packed {
    E items[N];

    float operator[](int i) const { return widen(items[i]); }
    void set(const float* values) {
        UNROLL for (int i = 0; i < N; i++) items[i] = narrow<E>(values[i]);
    }
};

template <class E, int N> struct alignas(smaller(16, N * 2)) Packed<E, N, true> {
    u32 words[N / 2];

    float operator[](int i) const { return unpack<E>(words[i / 2], i % 2); }
    void set(const float* values) {
        UNROLL for (int i = 0; i < N / 2; i++) words[i] = pack<E>(values[2 * i], values[2 * i + 1]);
    }
};

// Zeros where `valid` is false, and then the address is not touched.
template <int N, class E> inline Packed<E, N> load(const E* from, bool valid = true) {
    Packed<E, N> packed = {};
    if (valid) packed = *reinterpret_cast<const Packed<E, N>*>(from);
    return packed;
}

template <int N, class E> inline void store(E* to, const float (&values)[N]) {
    Packed<E, N> packed;
    packed.set(values);
    *reinterpret_cast<Packed<E, N>*>(to) = packed;
}

inline float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
inline float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp(-x)); }
inline float silu(float x) { return x * sigmoid(x); }

// The polynomial gives log(1 + e) / e to 2.4e-7, with no branch and in far fewer instructions than log1pf.
inline float softplus(float x) {
    constexpr float TERMS[] = {-0.008335844f, 0.043368503f, -0.106674545f, 0.1767525f,
                               -0.24470374f,  0.33271167f,  -0.49997124f,  0.99999976f};
    float e = fast_exp(-fabsf(x)), ratio = TERMS[0];
    UNROLL for (int i = 1; i < 8; i++) ratio = fmaf(ratio, e, TERMS[i]);
    return fmaf(ratio, e, fmaxf(x, 0.f));
}

inline float silu_slope(float x) {
    float s = sigmoid(x);
    return s * fmaf(x, 1.f - s, 1.f);
}

// Reductions run over a fixed tree and give the result to every thread that takes part.
template <int LANES = 32, class V, class Combine> inline V warp_reduce(V value, Combine combine) {
    UNROLL for (int gap = LANES / 2; gap > 0; gap /= 2) value = combine(value, shuffle_xor(value, gap));
    return value;
}

template <int LANES = 32> inline float warp_sum(float value) {
    return warp_reduce<LANES>(value, [](float a, float b) { return a + b; });
}

template <int THREADS, class V, class Combine> inline V block_reduce(V value, Combine combine) {
    value = warp_reduce(value, combine);
    if constexpr (THREADS > 32) {
        __shared__ V of_warp[THREADS / 32];
        __syncthreads();  // the previous call's readers are done
        if (lane_id() == 0) of_warp[warp_id()] = value;
        __syncthreads();
        value = of_warp[0];
        UNROLL for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, of_warp[warp]);
    }
    return value;
}

template <int THREADS> inline float block_sum(float value) {
    return block_reduce<THREADS>(value, [](float a, float b) { return a + b; });
}

template <int THREADS> inline float block_max(float value) {
    return block_reduce<THREADS>(value, [](float a, float b) { return fmaxf(a, b); });
}
