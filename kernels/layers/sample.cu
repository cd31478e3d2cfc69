// Picks each row's next token and advances its position; mamba_rt/backends/interface/sampling.py has the rules.
// A block takes a row. Cuts are found by counting in integers and the draw is a race with
// exponential times, so no result depends on the order of threads.
#include "layers/contest.cuh"
#include "layers/log_softmax.cuh"
#include "lib/random.cuh"

constexpr int BINS = 256, COPIES = THREADS / 64;  // most tokens meet in a few bins, so lanes count apart
constexpr float WHOLE = 1 << 30;  // a probability of one, as an integer weight

struct Settings {
    float temperature, top_k, top_p, min_p, repetition_penalty, logprobs;
    float presence_penalty, frequency_penalty, has_offsets, has_mask;
};

constexpr u8 DRAWN = 2;  // in `seen`
constexpr Settings SCORING = {0.f, 0.f, 1.f, 0.f, 1.f, 1.f};

struct Row {
    const float* logits;
    int size;
    const u8* seen;  // this and the next two are null if the row has no use for them
    const float* offsets;
    const u32* mask;
    float penalty;

    bool is_steered() const { return seen || offsets || mask; }

    // Applies the penalty, the offsets and the mask to values[j], which is the logit of id(j).
    template <int N, class Id> void steer(float (&values)[N], Id id) const {
        if (seen) {
            u8 was_seen[N];
            UNROLL for (int j = 0; j < N; j++) was_seen[j] = seen[id(j)];
            UNROLL for (int j = 0; j < N; j++)
                if (was_seen[j]) values[j] *= values[j] > 0.f ? fast_reciprocal(penalty) : penalty;
        }
        if (offsets) {
            UNROLL for (int j = 0; j < N; j++) values[j] += offsets[id(j)];
        }
        if (mask) {
            UNROLL for (int j = 0; j < N; j++)
                if (!(mask[id(j) / 32] >> id(j) % 32 & 1)) values[j] = -infinity();
        }
    }

    float steered(int id) const {
        float value[1] = {logits[id]};
        steer(value, [&](int) { return id; });
        return value[0];
    }
};

// Calls visit(id, logit) for this thread's share of the row, once steered.
template <class Visit> inline void each_logit(Row row, Visit visit) {
    constexpr int AHEAD = 8;
    for (int first = threadIdx.x; first < row.size; first += AHEAD * THREADS) {
        auto id = [&](int j) { return smaller(first + j * THREADS, row.size - 1); };
        float logits[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) logits[j] = row.logits[id(j)];
        row.steer(logits, id);
        UNROLL for (int j = 0; j < AHEAD; j++)
            if (first + j * THREADS < row.size) visit(first + j * THREADS, logits[j]);
    }
}

// The same in fewer loads, with no steering and with other shares.
template <class Visit> inline void each_vector(Row row, Visit visit) {
    constexpr int AHEAD = 8;
    for (int first = VEC * threadIdx.x; first < row.size; first += AHEAD * VEC * THREADS) {
        auto id = [&](int i) { return first + i / VEC * VEC * THREADS + i % VEC; };
        Packed<float, VEC> logits[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) logits[j] = load<VEC>(row.logits + id(j * VEC), id(j * VEC) < row.size);
        UNROLL for (int i = 0; i < AHEAD * VEC; i++)
            if (id(i) < row.size) visit(id(i), logits[i / VEC][i % VEC]);
    }
}

inline float largest(Row row) {
    float best = -infinity();
    each_logit(row, [&](int, float logit) { best = fmaxf(best, logit); });
    return block_max<THREADS>(best);
}

inline int likeliest(Row row) {
    Contest contest;
    if (row.is_steered()) each_logit(row, [&](int id, float logit) { contest.offer(id, logit); });
    else each_vector(row, [&](int id, float logit) { contest.offer(id, logit); });
    return contest.winner();
}

// The smallest limit such that the tokens whose gap is within it weigh at least `wanted`, or all
// that there is. Gaps are not negative, so their bits sort as they do; each round fixes a byte.
template <class Gap, class Weight> inline float cut(Row row, u32 wanted, Gap gap, Weight weight) {
    __shared__ u32 copies[COPIES][BINS + 1], bins[BINS];
    u32 limit = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (int i = threadIdx.x; i < COPIES * BINS; i += THREADS) copies[i / BINS][i % BINS] = 0;
        __syncthreads();
        each_logit(row, [&](int, float logit) {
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

inline int draw(Row row, Settings settings, u64 key) {
    float best = largest(row), coldness = 1.f / settings.temperature;
    auto gap = [&](float logit) { return logit == best ? 0.f : (best - logit) * coldness; };

    float limit = infinity();
    auto mass = [&](float distance) { return distance <= limit ? fast_exp(-distance) : 0.f; };
    if (settings.top_k > 0.f && settings.top_k < row.size) limit = cut(row, settings.top_k, gap, [](float) { return 1u; });
    if (settings.top_p < 1.f) {
        float sum = 0.f;
        each_logit(row, [&](int, float logit) { sum += mass(gap(logit)); });
        float unit = WHOLE / block_sum<THREADS>(sum);
        auto weight = [&](float distance) { return u32(fmaf(mass(distance), unit, 0.5f)); };
        limit = cut(row, fmaxf(settings.top_p * WHOLE, 1.f), gap, weight);
    }
    if (settings.min_p > 0.f) limit = fminf(limit, -logf(settings.min_p));

    // A thread's share of the row is a group. Two races pick a group by its mass, then a token in it.
    auto speed = [&](float weight, int runner) {
        float uniform = fminf((u32(random_bits(key, runner) >> 32) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
        return weight / -log1pf(-uniform);
    };
    float group_mass = 0.f;
    each_logit(row, [&](int, float logit) { group_mass += mass(gap(logit)); });
    Contest groups, members;
    groups.offer(threadIdx.x, speed(group_mass, threadIdx.x));
    for (int id = groups.winner() + threadIdx.x * THREADS; id < row.size; id += THREADS * THREADS)
        members.offer(id, speed(mass(gap(row.steered(id))), THREADS + id));
    return members.winner();
}

// Given targets, it only scores them. The columns from `vocab` to `width` are padding, which is never drawn.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
sample(Matrix<float> all_logits, Vector<int> tokens, Vector<float> logprobs, Vector<int> targets, Vector<int> positions,
       Matrix<u8> seen, Vector<Settings> all_settings, Vector<u64> seeds, Vector<int> slots, Matrix<float> offsets,
       Matrix<u32> masks, int vocab, int width) {
    int sequence = blockIdx.x, slot = slot_of(slots, sequence);
    int position = targets ? 0 : __ldcg(positions + sequence);
    Settings settings = targets ? SCORING : all_settings[sequence];
    wait_for_inputs();
    if (position < 0) return;

    const float* logits = all_logits[sequence];
    Row row = {logits,
               vocab,
               settings.repetition_penalty == 1.f ? nullptr : seen[slot],
               settings.has_offsets == 0.f ? nullptr : offsets[slot],
               settings.has_mask == 0.f ? nullptr : masks[sequence],
               settings.repetition_penalty};
    int token = settings.temperature == 0.f ? likeliest(row) : draw(row, settings, random_bits(seeds[sequence], position));
    LogSoftmax logprob = settings.logprobs == 0.f ? LogSoftmax{} : log_softmax<THREADS, (VEC > 1)>(logits, width);
    if (threadIdx.x > 0) return;
    tokens[sequence] = token;
    logprobs[sequence] = logprob.of(logits[targets ? targets[sequence] : token]);
    if (targets) return;
    if (row.offsets) {
        float presence = seen[slot][token] == DRAWN ? 0.f : settings.presence_penalty;
        offsets[slot][token] = (offsets[slot][token] - presence) - settings.frequency_penalty;
    }
    positions[sequence] = position + 1, seen[slot][token] = DRAWN;
}

LAUNCH(THREADS, 0)
