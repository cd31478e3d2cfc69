// erf if ERF, and else tanh, of alpha x + shift.
#pragma once
#include "extras/bitnet/head.cuh"

struct Curve {
    float alpha, shift;

    Curve(Vector<float> alpha, Vector<float> shift) : alpha(alpha[0]), shift(shift ? shift[0] : 0.f) {}

    float at(float x) const {
        float z = fmaf(alpha, x, shift);
        return ERF ? erff(z) : tanhf(z);
    }

    // By the curve's argument, given its value there.
    float slope(float x, float value) const {
        constexpr float TWO_OVER_ROOT_PI = 1.12837917f;
        float z = fmaf(alpha, x, shift);
        return ERF ? TWO_OVER_ROOT_PI * fast_exp(-z * z) : fmaf(-value, value, 1.f);
    }
};
