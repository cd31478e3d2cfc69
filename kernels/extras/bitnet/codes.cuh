// BitNet's codes, from -LARGEST to LARGEST, as floats or as bytes: see `Coding` in mamba_rt/backends/interface/extras/projections.py.
#pragma once
#include "extras/bitnet/sizes.cuh"

inline float floored(float scale) { return scale < 1e-8f ? 1e-8f : scale; }

inline float code_of(float x, float scale) {
    float steps = BINARY || size_of(x) >= scale;
    if constexpr (LARGEST > 1) {
        float ratio = fmaxf(size_of(x) / scale, 0.f), whole = floorf(ratio);  // NaN gives 0
        steps = fminf(whole + (ratio - whole >= 0.5f), LARGEST);
    }
    return x < 0.f ? -steps : steps;
}

template <class E> inline void store_codes(E* to, const Packed<T, VEC>& x, float scale) {
    float codes[VEC];
    UNROLL for (int i = 0; i < VEC; i++) codes[i] = code_of(x[i], scale);
    if constexpr (sizeof(E) > 1) {
        store(to, codes);
    } else {
        Packed<E, VEC> bytes;
        UNROLL for (int i = 0; i < VEC; i++) bytes.items[i] = E(codes[i]);
        *reinterpret_cast<Packed<E, VEC>*>(to) = bytes;
    }
}
