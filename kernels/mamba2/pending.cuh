// Mamba-2's state at inference: S as of the last multiple of 64 tokens, and the "pending" tokens since then.
// Later tokens join their chunk, so every token is computed as in one unbroken pass, however the passes are cut.
// A slot holds both as ssd/packed.cuh has it. Only a sequence's position says how many tokens are pending, so one that
// is set back within its chunk forgets the tokens after that.
#pragma once
#include "lib/positions.cuh"
#include "ssd/decays.cuh"

// How many tokens are pending before the one at `position`.
inline int pending_before(int position) { return larger(position, 0) % CHUNK; }

// In a slot, each head's dt comes first, token after token. A dt of zero makes a token count for nothing.
inline float* pending_dt(float* pending, int head) { return pending + head * CHUNK; }

// In a saved state, a pending token is a row of f32: x, b, then dt.
constexpr int SAVED_B = HEADS * HEAD_DIM, SAVED_DT = SAVED_B + GROUPS * STATE, SAVED_WIDTH = ceil_div(SAVED_DT + HEADS, 8) * 8;
