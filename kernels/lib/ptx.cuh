// The machine instructions that portable kernels use, for sm_80 and later.
// tests/support/emulator/lib/ptx.cuh is this file's twin for the CPU: keep the two in step.
#pragma once
#include "lib/types.cuh"

// Ends a kernel file: tells the host the block size and the dynamic shared memory to launch with.
#define LAUNCH(threads, shared_bytes) \
    extern "C" { __device__ int launch_shape[2] = {threads, shared_bytes}; }

template <class Layout> inline Layout& shared_memory() {
    extern __shared__ __align__(1024) unsigned char bytes[];
    return *reinterpret_cast<Layout*>(bytes);
}

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// On Hopper a kernel starts while earlier ones still run. Every kernel calls this before it touches anything
// but weights, which no program writes before it reads them, and what a FENCE has made safe.
//
// With FENCE, later kernels start only once all earlier ones have ended. A pass begins with such a kernel, so
// its other kernels may read the positions and the initial state early, with __ldcg.
template <bool FENCE = false> inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    if constexpr (FENCE) asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
    else asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}

// threadIdx.x, read anew. What follows from it is then worked out again in each round of a loop, and holds no register.
inline u32 thread_anew() {
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

// __syncthreads for four neighbouring warps.
inline void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }

// Starts a cache line on its way to L2.
inline void prefetch(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// The same for a run of whole, aligned 16 bytes, by a warp.
inline void prefetch_all(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x % 32 == 0 && bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
    for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128) prefetch(static_cast<const char*>(start) + at);
#endif
}

// Stores 16 bytes that nothing here will read soon, so they are the first to leave L2.
inline void store_once(void* to, const u32* words) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float fast_root(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Off by under 1e-6 between -pi and pi.
inline float fast_sin(float x) {
    asm("sin.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

inline float fast_cos(float x) {
    asm("cos.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Two floats rounded to 16 bits each, `low` in the low half; and one half back as a float.
template <class Half> inline u32 pack(float low, float high) {
    u32 word;
    if constexpr (is_same<Half, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

template <class Half> inline float unpack(u32 word, int half) {
    if constexpr (is_same<Half, bf16>) return __uint_as_float(half ? word & 0xffff0000u : word << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(half ? word >> 16 : word)));
    return value;
}

template <class V> inline V shuffle(V value, int lane) { return __shfl_sync(~0u, value, lane); }
template <class V> inline V shuffle_xor(V value, int bits) { return __shfl_xor_sync(~0u, value, bits); }

// Starts copying `bytes` (0 to 16) to shared memory, and zeros for the rest of the 16.
inline void copy_async(void* shared, const void* global, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes)
                 : "memory");
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> inline void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8 x 8 matrices of 16-bit values; lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSE> inline void load_matrices(u32* out, u32 row) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(row) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(row) : "memory");
}

template <bool TRANSPOSE> inline void load_matrices(u32* out, const void* row) { load_matrices<TRANSPOSE>(out, shared_address(row)); }

// c (16 x 8) += a (16 x 16) b (16 x 8), across a warp.
template <class Half> inline void mma_16x8x16(float* c, const u32* a, const u32* b) {
#define MMA(type)                                                                                   \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (is_same<Half, bf16>) MMA("bf16");
    else MMA("f16");
#undef MMA
}

inline u32 to_tf32(float x) {
    u32 word;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
    return word;
}

inline void mma_tf32_16x8x8(float* c, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
