// Each row's Note, and each warp's share of the slope's gradient. With Z the denominator:
//
//     dR[t, s] = (dP[t, s] - sign(R[t, s]) mean[t]) / Z[t]          d_slope = the sum of dR[t, s] (s - t)
//
// With values, `d_out` is dy and dP = dy v^T. Without, it is dP.
#include "extras/l1_attention/walk.cuh"

extern "C" __global__ void __launch_bounds__(WARPGROUP, sizeof(T) == 2 ? 3 : 1)
l1_backward_rows(Vector<Note> all_notes, Matrix<float> d_slopes, Matrix<T> d_out, Matrix<T> values, Matrix<T> queries,
                 Vector<float> slopes, int length, float scale) {
    Block<> own(length);
    auto q = own.of<HEADS, LATENT>(queries);
    auto v = own.of<VALUE_HEADS, WIDTH>(values);
    auto dy = own.of<HEADS, WIDTH>(d_out);
    wait_for_inputs();
    float slope = slopes ? slopes[own.head] : 0.f;
    auto feed = make_feed<Q_DEPTH + (HAS_VALUES ? V_DEPTH : 1)>(own.tiles, [=](int other, int step) -> Windows {
        if (step < Q_DEPTH) return {q(own.head, own.tile, step), q(own.head, other, step)};
        if (!HAS_VALUES) return {own.square(d_out, own.tile, other), {}};
        return {dy(own.head, own.tile, step - Q_DEPTH), v(own.head, other, step - Q_DEPTH)};
    });

    RowSums sizes, dp_by_raw, dp_by_offset, sign_by_offset;
    NO_UNROLL for (int other = 0; other < own.tiles; other++) {
        Tile dots = {}, dp = {};
        feed.add_dots(dots, Q_DEPTH);
        if constexpr (HAS_VALUES) feed.add_dots(dp, V_DEPTH);
        else add(dp, load_left(feed.next().first));
        each([&](Place at) {
            float raw = own.raw(dots[at], at, other, scale, slope), offset = own.offset(at, other);
            sizes.add(at, fabsf(raw)), dp_by_raw.add(at, dp[at], raw);
            dp_by_offset.add(at, dp[at], offset), sign_by_offset.add(at, sign(raw), offset);
        });
    }

    float d_slope = 0.f;
    UNROLL for (int r = 0; r < 2; r++) {
        float inverse = 1.f / (warp_sum<4>(sizes.values[r]) + EPSILON), mean = warp_sum<4>(dp_by_raw.values[r]) * inverse;
        if (lane_id() % 4 == 0) own.notes(all_notes, own.head, own.tile)[place(2 * r).row] = {inverse, mean};
        d_slope += (dp_by_offset.values[r] - mean * sign_by_offset.values[r]) * inverse;
    }
    d_slope = warp_sum(d_slope);
    if (lane_id() == 0) d_slopes[(own.sequence * own.tiles + own.tile) * 4 + warp_id()][own.head] = d_slope;
}

LAUNCH(WARPGROUP, STAGES * sizeof(Stage))
