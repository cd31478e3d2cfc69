// One token of a selective scan, on a caller's state in place. For each channel of each head, with S of STATE values:
//
//     dt = dt + dt_bias, through softplus if SOFTPLUS      S = exp(dt a) S + dt x b      out = (S . c + skip x) silu(z)
//
// LANES lanes share a channel. Every array has a type and strides of its own, and z, skip and dt_bias may be absent.
// `slots`, if present, gives each sequence's row of the state. One that is out of range is padding, and gets zeros.
#include "lib/common.cuh"

constexpr int THREADS = 128, OWN = ceil_div(STATE, LANES);

struct Place {
    i64 sequence;
    int head, channel;
};

// A stride is 0 for an axis that the array lacks. The heads of b and c are groups.
template <class E> struct Array {
    Vector<E> data;
    i64 sequence, head, channel, column;

    E& at(Place place, int col = 0) const {
        return data[place.sequence * sequence + place.head * head + place.channel * channel + col * column];
    }
    float read(Place place, int col = 0) const { return data ? widen(at(place, col)) : 0.f; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
state_update(Vector<T> out, Array<State> state, Array<T> x, Array<Dt> raw_dt, Array<Rate> a, Array<T> b, Array<T> c,
             Array<Skip> skip, Array<T> z, Array<Bias> dt_bias, Vector<int> slots, int slot_count, int sequences,
             int heads, int head_dim, int groups) {
    i64 job = global_thread() / LANES;
    Place own = {job / head_dim / heads, int(job / head_dim % heads), int(job % head_dim)};
    int lane = threadIdx.x % LANES;
    wait_for_inputs();

    bool inside = own.sequence < sequences;
    Place kept = {inside && slots ? slots[own.sequence] : own.sequence, own.head, own.channel};
    Place shared = {own.sequence, own.head / (heads / groups), 0};
    bool active = inside && kept.sequence >= 0 && kept.sequence < slot_count;

    float y = 0.f, input = 0.f;
    if (active) {
        float dt = raw_dt.read(own) + dt_bias.read(own), values[OWN];
        if (SOFTPLUS) dt = softplus(dt);
        input = x.read(own);
        UNROLL for (int i = 0; i < OWN; i++) {
            int col = i * LANES + lane;
            if (col >= STATE) continue;
            values[i] = fmaf(fast_exp(dt * a.read(own, col)), state.read(kept, col), dt * input * b.read(shared, col));
            y = fmaf(values[i], c.read(shared, col), y);
        }
        UNROLL for (int i = 0; i < OWN; i++)
            if (i * LANES + lane < STATE) state.at(kept, i * LANES + lane) = narrow<State>(values[i]);
    }
    y = warp_sum<LANES>(y);
    if (active) y = fmaf(skip.read(own), input, y) * (z.data ? silu(z.read(own)) : 1.f);
    if (inside && lane == 0) out[job] = narrow<T>(y);
}

LAUNCH(THREADS, 0)
