// dv = P^T dy. A block makes SHARE tiles of a head's columns, and walks every head that shares these values.
#include "extras/l1_attention/walk.cuh"

constexpr int GROUP = HEADS / VALUE_HEADS;

extern "C" __global__ void __launch_bounds__(WARPGROUP)
l1_backward_values(Matrix<T> dv, Vector<Note> all_notes, Matrix<T> d_out, Matrix<T> queries, Vector<float> slopes, int length,
                   float scale) {
    Block<VALUE_HEADS, parts_of(WIDTH)> own(length);
    auto q = own.of<HEADS, LATENT>(queries);
    auto dy = own.of<HEADS, WIDTH>(d_out);
    wait_for_inputs();
    auto feed = make_feed<Q_DEPTH + Blend::STEPS>(own.tiles * GROUP, [=](int turn, int step) -> Windows {
        int head = own.head + turn % GROUP, other = turn / GROUP;
        if (step < Q_DEPTH) return {q(head, own.tile, step), q(head, other, step)};
        return Blend::windows(dy, head, other, own.part, step - Q_DEPTH);
    });

    Blend blend;
    NO_UNROLL for (int turn = 0; turn < own.tiles * GROUP; turn++) {
        int head = own.head + turn % GROUP, other = turn / GROUP;
        float slope = slopes ? slopes[head] : 0.f;
        const Note* cols = own.notes(all_notes, head, other);
        Tile scores = {};
        feed.add_dots(scores, Q_DEPTH);
        each([&](Place at) { scores[at] = own.raw(scores[at], at, other, scale, -slope) * cols[at.col].inverse; });
        blend.add(scores, feed);
    }
    blend.finish<false>(own.of<VALUE_HEADS, WIDTH>(dv), own.head, own.tile, own.part);
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage))
