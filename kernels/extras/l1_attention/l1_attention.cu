// y = P v, in one walk. A block makes SHARE tiles of a head's columns.
#include "extras/l1_attention/walk.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP)
l1_attention(Matrix<T> y, Matrix<T> values, Matrix<T> queries, Vector<float> slopes, int length, float scale) {
    Block<HEADS, parts_of(WIDTH)> own(length);
    auto q = own.of<HEADS, LATENT>(queries);
    auto v = own.of<VALUE_HEADS, WIDTH>(values);
    wait_for_inputs();
    float slope = slopes ? slopes[own.head] : 0.f;
    auto feed = make_feed<Q_DEPTH + Blend::STEPS>(own.tiles, [=](int other, int step) -> Windows {
        if (step < Q_DEPTH) return {q(own.head, own.tile, step), q(own.head, other, step)};
        return Blend::windows(v, own.head, other, own.part, step - Q_DEPTH);
    });

    Blend blend;
    NO_UNROLL for (int other = 0; other < own.tiles; other++) {
        Tile scores = {};
        feed.add_dots(scores, Q_DEPTH);
        each([&](Place at) { scores[at] = own.raw(scores[at], at, other, scale, slope); });
        blend.add(scores, feed);
    }
    blend.finish<true>(own.of<HEADS, WIDTH>(y), own.head, own.tile, own.part);
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage))
