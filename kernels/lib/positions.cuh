// Positions give each token's place in its document; mamba_rt/backends/interface/runtime.py has the rules.
#pragma once
#include "lib/common.cuh"

// The tokens of a row that come before its padding. The search starts from the end, as the padding is mostly short.
inline int unpadded(const int* positions, int length) {
    int low = length - 1, high = length;
    for (int stride = 2; low >= 0 && positions[low] < 0; stride *= 2) high = low, low = larger(low - stride, -1);
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (positions[middle] >= 0) low = middle;
        else high = middle;
    }
    return high;
}
