// Top-k and top-p keep the tokens whose gap is within a limit. A gap is how far a log-probability lies below the best.
// The limit is defined by counting in integers, so it does not depend on the order of threads.
#pragma once
#include "layers/contest.cuh"
#include "layers/logit_row.cuh"

struct Gap {
    float best, coldness;  // the largest logit, which is finite, and 1 / temperature

    float operator()(float logit) const { return (best - logit) * coldness; }
};

inline float mass_within(float limit, float gap) { return gap <= limit ? fast_exp(-gap) : 0.f; }

struct Tallies {
    static constexpr int BINS = 256, COPIES = THREADS / 64;  // most tokens meet in a few bins, so lanes count apart
    u32 copies[COPIES][BINS + 1], bins[BINS];
};

// The smallest limit such that the tokens whose gap is within it weigh at least `wanted`, or all
// that there is. Gaps are not negative, so their bits sort as they do; each round fixes a byte.
template <class Weight> inline float cut(Tallies& tallies, const Row& row, u32 wanted, Gap gap, Weight weight) {
    constexpr int BINS = Tallies::BINS, COPIES = Tallies::COPIES;
    auto& copies = tallies.copies;
    auto& bins = tallies.bins;
    u32 limit = 0;
    NO_UNROLL for (int shift = 24; shift >= 0; shift -= 8) {
        for (int i = threadIdx.x; i < COPIES * BINS; i += THREADS) copies[i / BINS][i % BINS] = 0;
        __syncthreads();
        each_logit_quickly(row, [&](int, float logit) {
            u32 bits = __float_as_uint(gap(logit));
            if ((bits ^ limit) >> shift >= BINS) return;
            if (u32 amount = weight(gap(logit))) atomicAdd(&copies[threadIdx.x % COPIES][bits >> shift & BINS - 1], amount);
        });
        __syncthreads();
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
            u32 sum = 0;
            UNROLL for (int copy = 0; copy < COPIES; copy++) sum += copies[copy][bin];
            bins[bin] = sum;
        }
        __syncthreads();

        // Every warp finds the bin in which the running weight reaches `wanted`.
        const u32* own = bins + lane_id() * (BINS / 32);
        u32 sum = 0, below = 0;
        UNROLL for (int i = 0; i < BINS / 32; i++) sum += own[i];
        u32 running = sum;
        UNROLL for (int reach = 1; reach < 32; reach *= 2) {
            u32 earlier = shuffle(running, larger(lane_id() - reach, 0));
            if (lane_id() >= reach) running += earlier;
        }
        u32 total = shuffle(running, 31), short_bins = 0;
        if (wanted > total) wanted = total;
        running -= sum;
        UNROLL for (int i = 0; i < BINS / 32; i++)
            if ((running += own[i]) < wanted) short_bins++, below += own[i];
        limit |= warp_reduce(short_bins, [](u32 a, u32 b) { return a + b; }) << shift;
        wanted -= warp_reduce(below, [](u32 a, u32 b) { return a + b; });
    }
    return __uint_as_float(limit);
}

// Walks the row up to nine times. A `top_k` of 0 and a `top_p` of 1 are off.
inline float exact_limit(const Row& row, Gap gap, float top_k, float top_p) {
    constexpr float WHOLE = 1 << 30;  // a probability of one, as an integer weight
    __shared__ Tallies tallies;
    float limit = top_k > 0.f ? cut(tallies, row, top_k, gap, [](float) { return 1u; }) : infinity();
    if (top_p >= 1.f) return limit;
    float sum = 0.f;
    each_logit(row, [&](int, float logit) { sum += mass_within(limit, gap(logit)); });
    float unit = WHOLE / block_sum<THREADS>(sum);
    auto weight = [&](float distance) { return u32(fmaf(mass_within(limit, distance), unit, 0.5f)); };
    return cut(tallies, row, fmaxf(top_p * WHOLE, 1.f), gap, weight);
}

struct Bounds {
    float low, high;
};

// Counts the tokens by their gap, rounded to a multiple of STEP. A thread owns a run of the bins.
struct Histogram {
    static constexpr int BINS = THREADS > 64 ? 4096 : 512, OWN = BINS / THREADS;
    static constexpr float REACH = 32.f, STEP = REACH / BINS;  // no token beyond REACH has any weight
    float values[OWN];

    static int bin(int i) { return threadIdx.x * OWN + i; }

    Histogram(const Row& row, Gap gap) {
        constexpr float ROUNDER = STEP * 0x1p23f;  // adding it leaves a gap's bin in the low bits
        __shared__ u32 counts[BINS];
        UNROLL for (int i = 0; i < OWN; i++) counts[i * THREADS + threadIdx.x] = 0;
        __syncthreads();
        each_logit_quickly(row, [&](int, float logit) {
            if (gap(logit) < REACH - STEP) atomicAdd(&counts[__float_as_uint(gap(logit) + ROUNDER) % BINS], 1u);
        });
        __syncthreads();
        UNROLL for (int i = 0; i < OWN; i++) values[i] = counts[bin(i)];
    }

    // Turns each value into the sum up to its bin, and returns the total.
    float accumulate() {
        __shared__ float of_warp[THREADS / 32];
        auto scan = [](float value) {
            UNROLL for (int reach = 1; reach < 32; reach *= 2) {
                float earlier = shuffle(value, larger(lane_id() - reach, 0));
                if (lane_id() >= reach) value += earlier;
            }
            return value;
        };
        UNROLL for (int i = 1; i < OWN; i++) values[i] += values[i - 1];
        float in_warp = scan(values[OWN - 1]);
        __syncthreads();  // the previous call's readers are done
        if (lane_id() == 31) of_warp[warp_id()] = in_warp;
        __syncthreads();
        float warps = scan(lane_id() < THREADS / 32 ? of_warp[lane_id()] : 0.f);
        float before = (shuffle(warps, warp_id()) - of_warp[warp_id()]) + (in_warp - values[OWN - 1]);
        UNROLL for (int i = 0; i < OWN; i++) values[i] += before;
        return shuffle(warps, 31);
    }

    // BINS if none does.
    int first_to_reach(float wanted) const {
        int first = BINS;
        UNROLL for (int i = OWN - 1; i >= 0; i--)
            if (values[i] >= wanted) first = bin(i);
        return lowest(first);
    }

    // Of any gap from the first of these bins to the second. Some gaps of the last bin were not counted.
    static Bounds between(int first, int last) {
        return {fmaxf((smaller(first, BINS - 1) - 0.5f) * STEP, 0.f), last < BINS - 1 ? (last + 0.5f) * STEP : infinity()};
    }
};

// Bounds on exact_limit, from one walk.
inline Bounds rough_limit(const Row& row, Gap gap, float top_k, float top_p) {
    Histogram counts(row, gap), masses = counts;
    int last = Histogram::BINS;
    if (top_k > 0.f) counts.accumulate(), last = counts.first_to_reach(top_k);
    if (top_p >= 1.f) return Histogram::between(last, last);

    float doubtful = 0.f;  // the mass of the bin in which top-k cuts
    UNROLL for (int i = 0; i < Histogram::OWN; i++) {
        masses.values[i] *= mass_within(last * Histogram::STEP, Histogram::bin(i) * Histogram::STEP);
        if (Histogram::bin(i) == last) doubtful = masses.values[i];
    }
    if (top_k > 0.f) doubtful = highest(doubtful);
    // A bin's mass is off by up to half a STEP, which moves a share p by up to STEP p (1 - p). The other two terms
    // cover exact_limit's rounding of each weight, and the rounding of sums there and here.
    float total = masses.accumulate(), error = Histogram::STEP * top_p * (1.f - top_p) + row.size * (0x1p-30f + 1e-7f / THREADS) + 3e-5f;
    float margin = 1.1f * (total * error + doubtful);
    int first = masses.first_to_reach(top_p * total - margin);
    return Histogram::between(smaller(first, last), smaller(masses.first_to_reach(top_p * total + margin), last));
}
