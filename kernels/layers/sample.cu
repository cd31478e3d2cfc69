// Picks each row's next token and advances its position; mamba_rt/backends/interface/sampling.py has the rules.
// A block takes a row. The draw is a race with exponential times, so no result depends on the order of threads.
#include "layers/cuts.cuh"
#include "layers/log_softmax.cuh"
#include "lib/random.cuh"

struct Settings {
    float temperature, top_k, top_p, min_p, repetition_penalty, logprobs;
    float presence_penalty, frequency_penalty, has_offsets, has_mask;
};

constexpr u8 DRAWN = 2;  // in `seen`
constexpr Settings SCORING = {0.f, 0.f, 1.f, 0.f, 1.f, 1.f};

constexpr int UNDECIDED = -1;

inline int likeliest(const Row& row) {
    Contest contest;
    each_logit_quickly(row, [&](int id, float logit) { contest.offer(id, logit); });
    return contest.winner();
}

// A thread's share of the row is a group. Two races pick a group by its mass, then a token in it.
struct Race {
    u64 key;
    float group_time;

    Race() = default;
    Race(u64 seed, int position) : key(random_bits(seed, position)), group_time(time(threadIdx.x)) {}

    float time(int runner) const {
        float uniform = fminf((u32(random_bits(key, runner) >> 32) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
        return -log1pf(-uniform);
    }

    // The token that wins under every limit within the bounds, or UNDECIDED.
    int winner(const Row& row, Gap gap, Bounds limit) const {
        float group_mass = 0.f, sure_mass = 0.f;
        each_logit(row, [&](int, float logit) { group_mass += mass_within(limit.high, gap(logit)); });
        Contest groups, members;
        groups.offer(threadIdx.x, group_mass / group_time);
        int group = groups.winner();
        for (int id = group + threadIdx.x * THREADS; id < row.size; id += THREADS * THREADS) {
            float distance = gap(row.steered(id));
            members.offer(id, mass_within(limit.high, distance) / time(THREADS + id));
            sure_mass += mass_within(limit.low, distance);
        }
        int token = members.winner();
        if (limit.low == limit.high) return token;

        // Both must still win if their group has its least mass, and every other its most. 0.999 allows for rounding.
        sure_mass = 0.999f * quick_reduce(sure_mass, [](float a, float b) { return a + b; });
        bool is_sure = gap(row.steered(token)) <= limit.low;
        Contest again;
        again.offer(threadIdx.x, threadIdx.x == group ? sure_mass / group_time : groups.best);
        return again.winner() == group && is_sure ? token : UNDECIDED;
    }
};

// Bounds on the cuts' limit nearly always settle the race, and are much quicker to find than the limit.
inline int draw(const Row& row, const Settings& settings, Race race) {
    float best = -infinity();
    each_logit_quickly(row, [&](int, float logit) { best = fmaxf(best, logit); });
    Gap gap{highest(best), 1.f / settings.temperature};
    if (fabsf(gap.best) == infinity()) return likeliest(row);

    float top_k = settings.top_k < row.size ? settings.top_k : 0.f, top_p = settings.top_p;
    float widest = settings.min_p > 0.f ? -logf(settings.min_p) : infinity();
    Bounds limit = top_k > 0.f || top_p < 1.f ? rough_limit(row, gap, top_k, top_p) : Bounds{widest, widest};
    int token = race.winner(row, gap, {fminf(limit.low, widest), fminf(limit.high, widest)});
    if (token != UNDECIDED) return token;
    float exact = fminf(exact_limit(row, gap, top_k, top_p), widest);
    return race.winner(row, gap, {exact, exact});
}

// Given targets, it only scores them. The columns from `vocab` to `width` are padding, which is never drawn.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
sample(Matrix<float> all_logits, Vector<int> tokens, Vector<float> logprobs, Vector<int> targets, Vector<int> positions,
       Matrix<u8> seen, Vector<Settings> all_settings, Vector<u64> seeds, Vector<int> slots, Matrix<float> offsets,
       Matrix<u32> masks, int vocab, int width) {
    int sequence = blockIdx.x, slot = slot_of(slots, sequence);
    int position = targets ? 0 : __ldcg(positions + sequence);
    __shared__ Settings settings;  // here, as a block of 1,024 threads has few registers
    __shared__ Row row;
    if (threadIdx.x == 0) {
        settings = targets ? SCORING : all_settings[sequence];
        row = {all_logits[sequence],
               vocab,
               settings.repetition_penalty == 1.f ? nullptr : seen[slot],
               settings.has_offsets == 0.f ? nullptr : offsets[slot],
               settings.has_mask == 0.f ? nullptr : masks[sequence],
               settings.repetition_penalty};
    }
    __syncthreads();
    Race race = settings.temperature == 0.f ? Race() : Race(seeds[sequence], position);
    wait_for_inputs();
    if (position < 0) return;

    const float* logits = all_logits[sequence];
    int token = settings.temperature == 0.f ? likeliest(row) : draw(row, settings, race);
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
