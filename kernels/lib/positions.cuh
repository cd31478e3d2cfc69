// Positions give each token's place in its document; mamba_rt/backends/interface/runtime.py has the rules.
#pragma once

// The tokens of a row that come before its padding.
inline int unpadded(const int* positions, int length) {
    if (positions[length - 1] >= 0) return length;
    int low = 0, high = length - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (positions[middle] >= 0) low = middle + 1;
        else high = middle;
    }
    return low;
}
