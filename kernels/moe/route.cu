// Chooses each token's experts, the best first, and their weights. Padding gets the expert -1.
// Constants: those of router.cuh, GROUPS and TOP_GROUPS.
#include "moe/router.cuh"

// The highest value in the warp and its place, which is the lowest on a tie.
struct Best {
    float value = -infinity();
    int place = 0x7fffffff;

    void offer(float other, int its_place) {
        if (other > value || (other == value && its_place < place)) value = other, place = its_place;
    }

    Best of_warp() const {
        float top = warp_reduce(value, [](float a, float b) { return fmaxf(a, b); });
        return {top, warp_reduce(value == top ? place : 0x7fffffff, [](int a, int b) { return smaller(a, b); })};
    }
};

// Of the experts for which allowed(expert) holds.
template <class Allowed> inline Best best_of(const float (&merits)[OWN], Allowed allowed) {
    Best best;
    UNROLL for (int i = 0; i < OWN; i++)
        if (expert_of(i) < EXPERTS && allowed(i)) best.offer(merits[i], expert_of(i));
    return best.of_warp();
}

// A bit for each group that the token may choose from. Lane g holds the merit of group g.
inline u32 open_groups(const float (&merits)[OWN]) {
    float own_merit = 0.f;
    for (int group = 0; group < GROUPS; group++) {
        auto inside = [&](int i) { return expert_of(i) / (EXPERTS / GROUPS) == group; };
        Best first = best_of(merits, inside);
        Best second = best_of(merits, [&](int i) { return inside(i) && expert_of(i) != first.place; });
        if (lane_id() == group) own_merit = first.value + second.value;
    }
    u32 open = 0;
    for (int n = 0; n < TOP_GROUPS; n++) {
        Best group;
        if (lane_id() < GROUPS && !(open >> lane_id() & 1)) group.offer(own_merit, lane_id());
        open |= 1u << group.of_warp().place;
    }
    return open;
}

extern "C" __global__ void __launch_bounds__(THREADS)
route(Vector<int> chosen, Vector<float> weights, Matrix<float> logits, Vector<float> bias, Vector<int> positions, float scale,
      int tokens) {
    i64 token = global_thread() / 32;
    float merits[OWN];
    UNROLL for (int i = 0; i < OWN; i++) merits[i] = bias && expert_of(i) < EXPERTS ? bias[expert_of(i)] : 0.f;
    wait_for_inputs();
    if (token >= tokens) return;

    Scores scores(logits[token]);
    UNROLL for (int i = 0; i < OWN; i++) merits[i] = fmaxf(merits[i] + scores.of[i], -1e30f);  // even NaN chooses someone
    u32 open = GROUPS > 1 ? open_groups(merits) : 1, taken = 0;
    int own_choice = -1;  // lane j keeps choice j
    float own_score = 0.f;
    for (int j = 0; j < TOP_K; j++) {
        int expert = best_of(merits, [&](int i) { return !(taken >> i & 1) && open >> expert_of(i) / (EXPERTS / GROUPS) & 1; }).place;
        float score = 0.f;
        UNROLL for (int i = 0; i < OWN; i++)
            if (expert_of(i) == expert) taken |= 1u << i, score = scores.of[i];
        score = shuffle(score, expert % 32);
        if (lane_id() == j) own_choice = expert, own_score = score;
    }
    if constexpr (NORMALIZE) own_score /= warp_sum(own_score) + 1e-20f;
    if (lane_id() >= TOP_K) return;
    chosen[token * TOP_K + lane_id()] = positions[token] < 0 ? -1 : own_choice;
    weights[token * TOP_K + lane_id()] = own_score * scale;
}

LAUNCH(THREADS, 0)
