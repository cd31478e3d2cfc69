// Every head's queries and keys for the scan, the keys one token late, and `mix`, by which a token sees itself.
#include "mamba3/head.cuh"

extern "C" __global__ void __launch_bounds__(32 * TEAM)
mamba3_keys(Matrix<T> q, Matrix<T> k, Matrix<float> mix, Matrix<float> final, Matrix<float> before, Matrix<T> normed,
            Matrix<float> rates, Vector<Pace> paces, Vector<Pair> phases, Vector<float> b_bias, Vector<float> c_bias,
            Vector<float> skip, Matrix<int> positions, int length) {
    Head head(b_bias, c_bias);
    Span span(head.chunk, length);
    float through = skip[head.index];
    Last *old = last_of(before, span.sequence, head.index), *last = last_of(final, span.sequence, head.index);
    wait_for_inputs();

    if (span.start == 0)
        repeat<ROWS>([&](int r) { (r < RANK ? Key::from_state(old->key[r]) : Key{}).to(head.row(k, span.first_token, r)); });

    Compass compass(phases + head.place * ANGLES);
    for (int i = 0; i < span.count; i++) {
        i64 token = span.first_token + i;
        int t = span.start + i;
        bool ends = last && is_last(positions[span.sequence], t, length);
        Pace pace = paces[head.place * SPAN + i];
        Key keys[RANK], queries[RANK];
        Pair turn[TURNING];
        head.load_keys(keys, queries, normed[token]);
        compass.advance(rates[token], pace.dt, positions[span.sequence][t] == 0);
        compass.read(turn);

        repeat<ROWS>([&](int r) {
            Key key = r < RANK ? keys[r].rotated(turn) : Key{}, query = r < RANK ? queries[r].rotated(turn) : Key{};
            query.to(head.row(q, token, r));
            if (t + 1 < length) key.to(head.row(k, token + 1, r));
            if (ends && r < RANK) key.to_state(last->key[r]);
        });
        if (ends && lane_id() == 0) last->own = pace.own;
        if (mix) repeat<RANK>([&](int r) {
            float value = mix_row(r, queries[r], keys, pace.own, through);
            if (lane_id() < RANK) mix[token][(head.index * RANK + r) * RANK + lane_id()] = value;
        });
    }
}

LAUNCH(32 * TEAM, 0)
