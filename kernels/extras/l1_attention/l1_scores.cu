// P, in two walks: the first sums each row's |R|, and the second forms R again and stores it divided.
#include "extras/l1_attention/walk.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP)
l1_scores(Matrix<T> p, Matrix<T> queries, Vector<float> slopes, int length, float scale) {
    Block<> own(length);
    auto q = own.of<HEADS, LATENT>(queries);
    wait_for_inputs();
    float slope = slopes ? slopes[own.head] : 0.f;
    auto feed = make_feed<Q_DEPTH>(2 * own.tiles, [=](int turn, int step) -> Windows {
        return {q(own.head, own.tile, step), q(own.head, turn < own.tiles ? turn : turn - own.tiles, step)};
    });

    RowSums sizes;
    NO_UNROLL for (int other = 0; other < own.tiles; other++) {
        Tile dots = {};
        feed.add_dots(dots, Q_DEPTH);
        each([&](Place at) { sizes.add(at, fabsf(own.raw(dots[at], at, other, scale, slope))); });
    }
    float inverse[2];
    UNROLL for (int r = 0; r < 2; r++) inverse[r] = 1.f / (warp_sum<4>(sizes.values[r]) + EPSILON);

    NO_UNROLL for (int other = 0; other < own.tiles; other++) {
        Tile scores = {};
        feed.add_dots(scores, Q_DEPTH);
        each([&](Place at) { scores[at] = own.raw(scores[at], at, other, scale, slope) * inverse[at.which_row()]; });
        Window<T> to = own.square(p, own.tile, other);
        if (length % 8 == 0) {
            store(to, scores);
        } else {  // P's rows are not aligned, even if q's are
            each([&](Place at) {
                if (to.holds(at.row, at.col)) *to.at(at.row, at.col) = narrow<T>(scores[at]);
            });
        }
    }
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage))
