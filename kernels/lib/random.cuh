// Random bits as a pure function of a key and a counter: SplitMix64, as in mamba_rt/backends/reference/random.py.
#pragma once
#include "lib/types.cuh"

inline u64 random_bits(u64 key, u64 counter) {
    u64 z = key + (counter + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return z ^ z >> 31;
}
