// The CPU twin of kernels/lib/ptx.cuh, and the parts of CUDA C++ that the kernels use.
#pragma once
#include "lib/types.cuh"
#include "machine.h"

#define __global__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
// It stands between `void` and the kernel's name. The blocks of a cluster cannot have __shared__ variables here.
#define __cluster_dims__(blocks, ...) clustered(); extern "C" { int cluster_blocks = blocks; } extern "C" void
#define LAUNCH(threads, shared_bytes)                                                              \
    static_assert((threads) <= 1024 && (threads) % 32 == 0);                                       \
    extern "C" { int launch_shape[2] = {threads, shared_bytes}; }

extern "C" {
// The machine changes these only while a thread is paused, and puts them back.
extern const Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* const dynamic_shared;

float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), fabsf(float), floorf(float), rintf(float);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), powf(float, float);
float sqrtf(float), sinf(float), cosf(float), tanhf(float), erff(float);
}

struct alignas(8) float2 {
    float x, y;
};

struct alignas(16) uint4 {
    u32 x, y, z, w;
};

inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline u32 atomicAdd(u32* to, u32 value) { return (*to += value) - value; }
inline u32 __vmaxu2(u32 a, u32 b) { return (u16(a) > u16(b) ? u16(a) : u16(b)) | (a > b ? a : b) >> 16 << 16; }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline u32 __ballot_sync(u32, bool vote) {
    const Parcel* votes = exchange(&vote, 1);
    u32 bits = 0;
    for (int lane = 0; lane < 32; lane++) bits |= u32(votes[lane][0]) << lane;
    return bits;
}
inline void __syncwarp() { exchange(nullptr, 0); }

template <class Layout> inline Layout& shared_memory() { return *reinterpret_cast<Layout*>(dynamic_shared); }

template <bool FENCE = false> inline void wait_for_inputs() { has_waited = true; }
template <class V> inline V __ldcg(const V* from) { return *from; }
template <class V> inline V __ldg(const V* from) { return *from; }
inline u32 thread_anew() { return threadIdx.x; }
inline void prefetch(const void*) {}
inline void prefetch_all(const void* start, int bytes) {
    if ((u64(start) | bytes) % 16) machine::fail("a misaligned bulk prefetch");
}
inline void store_once(void* to, const u32* words) { *(uint4*)to = {words[0], words[1], words[2], words[3]}; }
inline float fast_exp2(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float fast_root(float x) { return sqrtf(x); }
inline float fast_sin(float x) { return sinf(x); }
inline float fast_cos(float x) { return cosf(x); }
inline float fast_reciprocal(float x) { return 1.f / x; }

template <class Half> inline u32 round_to(float x) {
    if constexpr (!is_same<Half, bf16>) return __builtin_bit_cast(u16, _Float16(x));
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Half> inline u32 pack(float low, float high) { return round_to<Half>(low) | round_to<Half>(high) << 16; }

template <class Half> inline float unpack(u32 word, int half) {
    u16 bits = word >> 16 * half;
    return is_same<Half, bf16> ? __uint_as_float(u32(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

template <class V> inline V shuffle(V value, int lane) {
    return *reinterpret_cast<const V*>(exchange(&value, sizeof value)[lane & 31]);
}

template <class V> inline V shuffle_xor(V value, int bits) { return shuffle(value, threadIdx.x ^ bits); }

template <int PENDING> inline void wait_copies() { finish_copies(PENDING); }
template <bool TRANSPOSE> inline void load_matrices(u32* out, const void* row) { emulate_ldmatrix(out, row, TRANSPOSE); }
template <bool TRANSPOSE> inline void load_matrices(u32* out, u32 row) { emulate_ldmatrix(out, dynamic_shared + row, TRANSPOSE); }
template <class Half> inline void mma_16x8x16(float* c, const u32* a, const u32* b) { emulate_mma(c, a, b, is_same<Half, bf16>); }
inline u32 to_tf32(float x) { return __float_as_uint(x) + 0x1000 & ~0x1fffu; }

// What lets the host call a kernel, and check its arguments by their sizes. A float's is negative, and 0 ends them.
template <class... Arguments> struct Signature {
    static constexpr int sizes[] = {(is_same<Arguments, float> ? -4 : int(sizeof(Arguments)))..., 0};

    template <class Value> static Value unaligned(const void* from) {
        Value value;
        __builtin_memcpy(&value, from, sizeof value);
        return value;
    }

    template <int... I> struct Caller {
        static void call(void (*kernel)(Arguments...), void** values) { kernel(unaligned<Arguments>(values[I])...); }
    };
    using Call = Caller<__integer_pack(sizeof...(Arguments))...>;
};

template <class... Arguments> Signature<Arguments...> signature_of(void (*)(Arguments...));

#define EXPORT(kernel)                                                                                   \
    extern "C" const int* signature() { return decltype(signature_of(kernel))::sizes; }                  \
    extern "C" void enter(void** values) { decltype(signature_of(kernel))::Call::call(kernel, values); }
