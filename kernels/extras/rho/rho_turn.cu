// Turns q by its tokens' positions, or with BACKWARD turns the keys' gradient back into q's. For each of a head's PAIRS:
//
//     RoPE    keys[2i] + j keys[2i + 1] = (q[2i] + j q[2i + 1]) exp(j phase_i)
//     POPE    keys[i] + j keys[PAIRS + i] = softplus(q[i]) exp(j phase_i)
//
// `rates` are in 2^-64 of a turn for each token, so whole turns overflow and a phase is exact at any position.
// A thread takes VEC pairs of SHARE heads. Constants: T, VEC, HEADS, PAIRS, SHARE, POPE, BACKWARD.
#include "lib/common.cuh"

constexpr int THREADS = 256, PACKS = ceil_div(HEADS, SHARE);
constexpr float RADIANS = 6.283185307179586 / 4294967296.0;  // in 2^-32 of a turn

// VEC pairs of one head, which lie in two runs of VEC columns.
struct Pairs {
    Packed<T, VEC> runs[2];

    static int column(int head, int pair, int run) { return 2 * head * PAIRS + (POPE ? pair + run * PAIRS : 2 * pair + run * VEC); }
    static int place(int i, int part) { return POPE ? part * VEC + i : 2 * i + part; }
    float operator()(int i, int part) const { return runs[place(i, part) / VEC][place(i, part) % VEC]; }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
rho_turn(Matrix<T> out, Matrix<T> q, Matrix<T> d_keys, Vector<u64> rates, Vector<int> positions, Vector<int> start, int tokens,
         int length) {
    auto [token, col] = vector_of_thread<VEC>(PACKS * PAIRS);
    int first = col / PAIRS * SHARE, pair = col % PAIRS;
    wait_for_inputs();
    if (token >= tokens) return;

    Pairs pairs[SHARE];
    Packed<T, VEC> raw[SHARE];
    UNROLL for (int h = 0; h < SHARE; h++) {
        if (POPE) raw[h] = load<VEC>(q[token] + (first + h) * PAIRS + pair, first + h < HEADS);
        if (POPE && !BACKWARD) continue;
        UNROLL for (int run = 0; run < 2; run++)
            pairs[h].runs[run] = load<VEC>((BACKWARD ? d_keys : q)[token] + Pairs::column(first + h, pair, run), first + h < HEADS);
    }
    bool padding = positions[token] < 0;
    i64 position = start ? i64(start[int(token) / length]) + int(token) % length : positions[token];
    float cosines[VEC], sines[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        float phase = int(u64(position) * rates[pair + i] >> 32) * (BACKWARD ? -RADIANS : RADIANS);
        cosines[i] = cosf(phase), sines[i] = sinf(phase);
    }

    UNROLL for (int h = 0; h < SHARE; h++) {
        float turned[2][VEC];
        auto result = [&](int i, int part) -> float& { return turned[Pairs::place(i, part) / VEC][Pairs::place(i, part) % VEC]; };
        UNROLL for (int i = 0; i < VEC; i++) {
            if constexpr (POPE && !BACKWARD) {
                float size = softplus(raw[h][i]);
                result(i, 0) = size * cosines[i], result(i, 1) = size * sines[i];
            } else {
                result(i, 0) = fmaf(pairs[h](i, 0), cosines[i], -pairs[h](i, 1) * sines[i]);
                result(i, 1) = fmaf(pairs[h](i, 0), sines[i], pairs[h](i, 1) * cosines[i]);
                if (POPE) result(i, 0) *= padding ? 0.f : sigmoid(raw[h][i]);
            }
        }
        if (first + h >= HEADS) continue;
        if (POPE && BACKWARD) store(out[token] + (first + h) * PAIRS + pair, turned[0]);
        else UNROLL for (int run = 0; run < 2; run++) store(out[token] + Pairs::column(first + h, pair, run), turned[run]);
    }
}

LAUNCH(THREADS, 0)
