// Between the state that Mamba-3's kernels carry, Z and Last, and the plain one: S, k, x and theta, each dense, with the
// columns of S and k in the checkpoints' order. For each head,
//
//     S = Z + own * sum over r of (x mimo_x_r) k_r^T          turn = exp(i theta)
//
// A block takes one head of one sequence. A warp takes whole rows of S, or keys.
#pragma once
#include "mamba3/key.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// The block's head in a plain state, or in its gradient.
struct Plain {
    Vector<float> all_s, all_k, all_x, all_theta;

    float* s(int p) const { return all_s + (i64(blockIdx.x) * HEAD_DIM + p) * STATE; }
    float* k(int r) const { return all_k + (i64(blockIdx.x) * RANK + r) * STATE; }
    float& x(int p) const { return all_x[i64(blockIdx.x) * HEAD_DIM + p]; }
    float& theta(int m) const { return all_theta[i64(blockIdx.x) * ANGLES + m]; }
};

inline int own_sequence() { return blockIdx.x / HEADS; }
inline int own_head() { return blockIdx.x % HEADS; }

// The same in a carried one.
struct Carried {
    Matrix<float> state;

    float* z(int p) const { return state[own_sequence()] + i64(own_head() * HEAD_DIM + p) * STATE; }
    Last& last() const { return reinterpret_cast<Last*>(state[own_sequence()] + i64(CHANNELS) * STATE)[own_head()]; }
};

inline int mimo_place(int r, int p) { return (own_head() * RANK + r) * HEAD_DIM + p; }
inline float mimo_scale(Vector<float> mimo_x, int r, int p) { return MIMO ? mimo_x[mimo_place(r, p)] : 1.f; }
