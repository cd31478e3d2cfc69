// How much of a token's write, or of the state, is left at a later place in a chunk: a power of w, or nothing.
#pragma once
#include "extras/rho/rho.cuh"

constexpr int NOTHING = -1;  // in place of an exponent

// The decays of a tile of rows, in shared memory.
struct Decays {
    float log2_w[TILE];

    // The floor makes 0 to the power of 0 come out as 1.
    void fill(Vector<float> decay, int head, int tile) {
        if (threadIdx.x >= TILE) return;
        float exact = log2f(decay_of<BY_ROW>(decay, head, tile * TILE + threadIdx.x, ROWS));
        log2_w[threadIdx.x] = exact < -200.f ? -200.f : exact;
    }

    float power(int n, int row = 0) const {
        float value = fast_exp2(n * log2_w[BY_ROW ? row : 0]);
        return n < 0 ? 0.f : value;
    }

    float slope(int n, int row = 0) const { return n * power(n - 1, row); }
};

// The exponents, which document edges and padding decide.
struct Exponents {
    u64 starts = 0;  // a bit for each token that begins a document
    int tokens;

    Exponents(const Chunk& chunk, Vector<int> positions) : tokens(chunk.tokens) {
        UNROLL for (int first = 0; first < TILE; first += 32) {
            int t = first + lane_id();
            starts |= u64(__ballot_sync(~0u, t < tokens && positions[chunk.first_token + t] == 0)) << first;
        }
    }

    u64 starts_until(int t) const { return starts << (TILE - 1 - t) >> (TILE - 1 - t); }
    bool sees(int t, int s) const { return (s < t) & (starts_until(t) >> s <= 1); }

    int between(int t, int s) const { return sees(t, s) ? t - 1 - s + LAG : NOTHING; }
    int from_start(int t) const { return starts_until(t) ? NOTHING : t; }
    int to_end(int s) const { return (s < tokens) & (starts >> s <= 1) ? tokens - 1 - s + LAG : NOTHING; }
    int across() const { return starts ? NOTHING : tokens; }
};

// A decay for each row must go into r and k before their product. So halve the chunk again and again: each pair of tokens is
// parted by one cut, and its decay is that from the earlier token up to the cut times that from there to the later one.
// At each level, the later halves bring their r and the earlier halves their k, so one tile holds both operands.
struct Level {
    int half;

    bool parts(int t, int s) const { return (t ^ s) >= half && (t ^ s) < 2 * half; }
    bool later(int t) const { return t & half; }
    int exponent(int t) const { return (later(t) ? t : ~t) & (half - 1); }

    Left inputs(Shared& r, Shared& k) const {
        Left chosen = load_left(r), other = load_left(k);
        UNROLL for (int i = 0; i < 32; i += PER_WORD)
            if (!later(place(i).row)) chosen.words[i / PER_WORD] = other.words[i / PER_WORD];
        return chosen;
    }

    // Fills `operands`, for the whole block.
    void fill(Shared& operands, Shared& r, Shared& k, const Decays& decays) const {
        Left x = inputs(r, k), decayed = make_left([&](Place at) { return x[at] * decays.power(exponent(at.row), at.col); });
        __syncthreads();  // the last level's readers are done
        store(operands, decayed);
        warpgroup_tiles_ready();
    }
};
