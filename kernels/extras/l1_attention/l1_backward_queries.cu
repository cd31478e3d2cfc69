// dq = scale (dR + dR^T) q, with dR and `d_out` as in l1_backward_rows. A block makes SHARE tiles of a head's columns.
// R[t, s] and R[s, t] come from the same product.
#include "extras/l1_attention/walk.cuh"

constexpr int DP_STEPS = HAS_VALUES ? 2 * V_DEPTH : 1;

extern "C" __global__ void __launch_bounds__(WARPGROUP, 1)
l1_backward_queries(Matrix<T> dq, Vector<Note> all_notes, Matrix<T> d_out, Matrix<T> values, Matrix<T> queries,
                    Vector<float> slopes, int length, float scale) {
    Block<HEADS, parts_of(LATENT)> own(length);
    auto q = own.of<HEADS, LATENT>(queries);
    auto v = own.of<VALUE_HEADS, WIDTH>(values);
    auto dy = own.of<HEADS, WIDTH>(d_out);
    wait_for_inputs();
    float slope = slopes ? slopes[own.head] : 0.f;
    auto feed = make_feed<Q_DEPTH + DP_STEPS + Blend::STEPS>(own.tiles, [=](int other, int step) -> Windows {
        if (step < Q_DEPTH) return {q(own.head, own.tile, step), q(own.head, other, step)};
        int n = step - Q_DEPTH;
        if (n >= DP_STEPS) return Blend::windows(q, own.head, other, own.part, n - DP_STEPS);
        if (!HAS_VALUES) return {own.square(d_out, own.tile, other), own.square(d_out, other, own.tile)};
        if (n < V_DEPTH) return {dy(own.head, own.tile, n), v(own.head, other, n)};
        return {v(own.head, own.tile, n - V_DEPTH), dy(own.head, other, n - V_DEPTH)};
    });

    Blend blend;
    const Note* rows = own.notes(all_notes, own.head, own.tile);
    NO_UNROLL for (int other = 0; other < own.tiles; other++) {
        const Note* cols = own.notes(all_notes, own.head, other);
        Tile there = {}, back;  // Z dR at [t, s] and at [s, t]
        feed.add_dots(there, Q_DEPTH);
        each([&](Place at) {
            back[at] = -sign(own.raw(there[at], at, other, scale, -slope)) * cols[at.col].mean;
            there[at] = -sign(own.raw(there[at], at, other, scale, slope)) * rows[at.row].mean;
        });
        if constexpr (HAS_VALUES) {
            feed.add_dots(there, V_DEPTH);
            feed.add_dots(back, V_DEPTH);
        } else {
            Stage& dp = feed.next();
            add(there, load_left(dp.first));
            add(back, load_left<true>(dp.second));
        }
        each([&](Place at) { there[at] = fmaf(there[at], rows[at.row].inverse, back[at] * cols[at.col].inverse); });
        blend.add(there, feed);
    }
    blend.finish<false>(own.of<HEADS, LATENT>(dq), own.head, own.tile, own.part, scale);
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage))
