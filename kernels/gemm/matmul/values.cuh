// The number formats of products, to and from floats.
#pragma once
#include "lib/bytes.cuh"
#include "lib/common.cuh"

template <class E> constexpr bool is_whole = is_same<E, i8> || is_same<E, u8> || is_same<E, i32>;
template <class E> constexpr bool is_fp8 = is_same<E, e4m3> || is_same<E, e5m2>;

template <class E> inline auto value_of(E item) {
    if constexpr (is_same<E, f64>) return item;
    else if constexpr (is_whole<E>) return float(item);
    else if constexpr (is_same<E, e5m2>) return unpack<f16>(item.bits << 8, 0);
    else if constexpr (is_same<E, e4m3>)  // an f16 with these fields is 256 times smaller
        return (item.bits & 127) == 127 ? __uint_as_float(~0u) : 256 * unpack<f16>((item.bits & 128) << 8 | (item.bits & 127) << 7, 0);
    else return widen(item);
}

// The low four bits of `bits`, signed if Byte is.
template <class Byte> inline int nibble(int bits) { return Byte(bits << 4) >> 4; }

// The nearest whole number that BITS bits hold, signed if Byte is. Ties go to the even one, and NaN to the least.
template <class Byte, int BITS> inline u32 round_whole(float x) {
    constexpr int LEAST = is_same<Byte, i8> ? -(1 << BITS - 1) : 0, MASK = (1 << BITS) - 1;
    return __float_as_uint(fminf(fmaxf(x, LEAST), LEAST + MASK) + 0x1.8p23f) & MASK;
}

// The bits that pack_fp8 gives, on any GPU.
template <class Fp8> inline u32 round_fp8(float x) {
    constexpr int FRACTION = is_same<Fp8, e4m3> ? 3 : 2, BIAS = (1 << 6 - FRACTION) - 1, DROPPED = 23 - FRACTION;
    float size = fminf(fabsf(x), is_same<Fp8, e4m3> ? 448.f : 57344.f);
    int exponent = larger(__float_as_uint(size) >> 23, 128 - BIAS);
    float rounder = __uint_as_float(exponent + DROPPED << 23);  // whose last bit is worth as much as the result's
    u32 steps = __float_as_uint(size + rounder) - __float_as_uint(rounder);
    return x != x ? 127 : (exponent - 128 + BIAS << FRACTION) + steps | __float_as_uint(x) >> 31 << 7;
}

// Two neighbours. Narrow ones stay in one word, so that loading them takes a single instruction.
template <class E, int SIZE = sizeof(E)> struct alignas(2 * SIZE) Pair {
    E low, high;

    E operator[](int i) const { return i ? high : low; }
};

template <class E> struct Pair<E, 2> {
    u32 bits;

    E operator[](int i) const { return {u16(bits >> 16 * i)}; }
};

template <class E> struct Pair<E, 1> {
    u16 bits;

    E operator[](int i) const {
        if constexpr (is_whole<E>) return bits >> 8 * i;
        else return {u8(bits >> 8 * i)};
    }
};

// An i32 travels as the bits of a float, and is not rounded.
template <class E, class Real> inline Pair<E> round_pair(Real low, Real high) {
    if constexpr (is_same<E, i32>) return {i32(__float_as_uint(low)), i32(__float_as_uint(high))};
    else if constexpr (is_whole<E>) return {u16(round_whole<E, 8>(low) | round_whole<E, 8>(high) << 8)};
#if __CUDA_ARCH__ >= 890
    else if constexpr (is_fp8<E>) return {pack_fp8<E>(low, high)};
#else
    else if constexpr (is_fp8<E>) return {u16(round_fp8<E>(low) | round_fp8<E>(high) << 8)};
#endif
    else if constexpr (sizeof(E) == 2) return {pack<E>(low, high)};
    else return {low, high};
}
