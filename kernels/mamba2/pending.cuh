// Mamba-2's state at inference: S as of the last multiple of 64 tokens, and the "pending" tokens since then.
// Later tokens join their chunk, so every token is computed as in one unbroken pass, however the passes are cut.
// A pending token is a row of f32: x, b, then dt. A dt of zero makes it count for nothing.
//
// After them come a tag for each strip and a copy of S, rounded to 16 bits as mamba2_step holds it in registers. The copy
// halves what a step reads. It is valid while its tag names the kernel's type, and whoever changes S clears the tag.
#pragma once
#include "lib/positions.cuh"
#include "ssd/decays.cuh"

constexpr int PENDING_B = HEADS * HEAD_DIM, PENDING_DT = PENDING_B + GROUPS * STATE, PENDING_WIDTH = ceil_div(PENDING_DT + HEADS, 8) * 8;
constexpr int TAGS = HEADS * ceil_div(HEAD_DIM, 64), TAGS_AT = CHUNK * PENDING_WIDTH, STATE_16BIT_AT = TAGS_AT + ceil_div(TAGS, 32) * 32;

// How many tokens are pending before the one at `position`.
inline int pending_before(int position) { return larger(position, 0) % CHUNK; }
