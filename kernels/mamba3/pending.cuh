// Mamba-3's state at inference: Z and the last token as of the last full chunk, and the "pending" tokens since then.
// Later tokens join their chunk, so every token is computed as in one unbroken pass, however the passes are cut.
//
// A pending token is a row of f32: its inputs from x on, its normed b, and its rates. After the rows comes a status for each
// head, and there a saved state ends. A slot goes on with each head's StepOperands (head.cuh), after a count of the tokens in them.
// A step makes them again if that count is not the number of pending tokens.
//
// A state from elsewhere may end within a chunk and have nothing pending. It is then updated in full until that chunk ends.
#pragma once
#include "lib/positions.cuh"
#include "mamba3/mamba3.cuh"

constexpr int RAW_WIDTH = ANGLE_AT + ANGLES - X_AT, NORMED_AT = ceil_div(RAW_WIDTH, 8) * 8, RATES_AT = NORMED_AT + KEYS * STATE;
constexpr int PENDING_WIDTH = ceil_div(RATES_AT + ANGLES, 8) * 8;
constexpr int STATUS_AT = SPAN * PENDING_WIDTH, COUNTS_AT = STATUS_AT + ceil_div(HEADS, 32) * 32;
constexpr int OPERANDS_AT = COUNTS_AT + ceil_div(HEADS, 32) * 32;
constexpr float NONE_PENDING = 0.f, SOME_PENDING = 1.f;  // the statuses

inline int pending_before(int position, float status) { return status == NONE_PENDING ? 0 : larger(position, 0) % SPAN; }

// How many of a row's tokens enter the state. The rest stay pending. The row starts with the tokens that were pending.
inline int settled(const int* positions, int length) {
    int tokens = unpadded(positions, length);
    return positions[0] % SPAN == 0 ? tokens / SPAN * SPAN : tokens;
}
