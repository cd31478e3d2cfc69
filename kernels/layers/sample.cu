// Picks each row's next token and advances its position; mamba_rt/ops/sampling.py has the rules.
// A block takes a row. Cuts are found by counting in integers and the draw is an argmax over
// Gumbel noise, so no result depends on the order of threads.
#include "lib/common.cuh"
#include "lib/random.cuh"

constexpr int BINS = 256;
constexpr float WHOLE = 1 << 30;  // a probability of one, as an integer weight

struct Settings {
    float temperature, top_k, top_p, min_p, repetition_penalty, logprobs;
};

constexpr Settings SCORING = {0.f, 0.f, 1.f, 0.f, 1.f, 1.f};

struct Row {
    const float* logits;
    int size;
    const u8* seen;  // null without a penalty
    float penalty;
};

// Calls visit(id, logit) for this thread's share of the row, after the penalty.
template <class Visit> inline void each_logit(Row row, Visit visit) {
    constexpr int AHEAD = 8;
    for (int first = threadIdx.x; first < row.size; first += AHEAD * THREADS) {
        auto id = [&](int j) { return smaller(first + j * THREADS, row.size - 1); };
        float logits[AHEAD];
        UNROLL for (int j = 0; j < AHEAD; j++) logits[j] = row.logits[id(j)];
        if (row.seen) {
            u8 seen[AHEAD];
            UNROLL for (int j = 0; j < AHEAD; j++) seen[j] = row.seen[id(j)];
            UNROLL for (int j = 0; j < AHEAD; j++)
                if (seen[j]) logits[j] *= logits[j] > 0.f ? fast_reciprocal(row.penalty) : row.penalty;
        }
        UNROLL for (int j = 0; j < AHEAD; j++)
            if (first + j * THREADS < row.size) visit(first + j * THREADS, logits[j]);
    }
}

inline float largest(Row row) {
    float best = -infinity();
    each_logit(row, [&](int, float logit) { best = fmaxf(best, logit); });
    return block_max<THREADS>(best);
}

// The id with the highest score; the lowest such id on a tie.
template <class Score> inline int argmax(Row row, Score score) {
    float best = -infinity();
    int best_id = 0;
    each_logit(row, [&](int id, float logit) {
        if (float value = score(id, logit); value > best) best = value, best_id = id;
    });
    return block_reduce<THREADS>(best == block_max<THREADS>(best) ? best_id : row.size, [](int a, int b) { return smaller(a, b); });
}

// The smallest limit such that the tokens whose gap is within it weigh at least `wanted`, or all
// that there is. Gaps are not negative, so their bits sort as they do; each round fixes a byte.
template <class Gap, class Weight> inline float cut(Row row, u32 wanted, Gap gap, Weight weight) {
    __shared__ u32 bins[BINS];
    u32 limit = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        __syncthreads();
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
        __syncthreads();
        each_logit(row, [&](int, float logit) {
            u32 bits = __float_as_uint(gap(logit));
            if ((bits ^ limit) >> shift < BINS) atomicAdd(&bins[bits >> shift & BINS - 1], weight(gap(logit)));
        });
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
    if (settings.top_k > 0.f && settings.top_k < row.size) limit = cut(row, settings.top_k, gap, [](float) { return 1u; });
    if (settings.top_p < 1.f) {
        auto mass = [=](float distance) { return distance <= limit ? fast_exp(-distance) : 0.f; };
        float sum = 0.f;
        each_logit(row, [&](int, float logit) { sum += mass(gap(logit)); });
        float unit = WHOLE / block_sum<THREADS>(sum);
        limit = cut(row, fmaxf(settings.top_p * WHOLE, 1.f), gap, [&](float distance) { return u32(fmaf(mass(distance), unit, 0.5f)); });
    }
    if (settings.min_p > 0.f) limit = fminf(limit, -logf(settings.min_p));

    return argmax(row, [&](int id, float logit) {
        if (!(gap(logit) <= limit)) return -infinity();
        float uniform = fminf((u32(random_bits(key, id) >> 32) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
        return -gap(logit) - logf(-log1pf(-uniform));
    });
}

inline float log_sum_exp(Row row) {
    float top = largest(row), sum = 0.f;
    each_logit(row, [&](int, float logit) { sum += fast_exp(logit - top); });
    return top + logf(block_sum<THREADS>(sum));
}

// Given targets, it only scores them. The columns from `vocab` to `width` are padding, which is never drawn.
extern "C" __global__ void __launch_bounds__(THREADS)
sample(Matrix<float> all_logits, Vector<int> tokens, Vector<float> logprobs, Vector<int> targets, Vector<int> positions,
       Matrix<u8> seen, Vector<Settings> all_settings, Vector<u64> seeds, int vocab, int width) {
    int sequence = blockIdx.x;
    const float* logits = all_logits[sequence];
    wait_for_inputs();
    int position = targets ? 0 : positions[sequence];
    Settings settings = targets ? SCORING : all_settings[sequence];
    if (position < 0) return;

    Row row = {logits, vocab, settings.repetition_penalty == 1.f ? nullptr : seen[sequence], settings.repetition_penalty};
    int token = settings.temperature == 0.f ? argmax(row, [](int, float logit) { return logit; })
                                            : draw(row, settings, random_bits(seeds[sequence], position));
    float log_total = settings.logprobs == 0.f ? 0.f : log_sum_exp({logits, width, nullptr, 1.f});
    if (threadIdx.x > 0) return;
    tokens[sequence] = token;
    logprobs[sequence] = logits[targets ? targets[sequence] : token] - log_total;
    if (!targets) positions[sequence] = position + 1, seen[sequence][token] = 1;
}

LAUNCH(THREADS, 0)
