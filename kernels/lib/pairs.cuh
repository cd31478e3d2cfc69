// Arithmetic on two 16-bit floats in a word. tests/support/emulator/lib/pairs.cuh is this file's twin for the CPU.
#pragma once
#include "lib/ptx.cuh"

template <class Half> inline u32 fma_pairs(u32 a, u32 b, u32 c) {
    if constexpr (is_same<Half, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// (word & mask) ^ others, in one instruction, where the compiler would take two.
inline u32 mask_and_flip(u32 word, u32 mask, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(others));
    return word;
}
