// The running softmax of a tile of queries. A thread holds parts of two rows.
#pragma once
#include "attention/keys.cuh"

// Each row keeps its highest score so far, and shrinks its sums when that rises.
// A tile that a row does not see changes none of its bits.
struct PartialSoftmax {
    float peak[2] = {LOWEST, LOWEST};
    RowSums totals;
    Tile out[DEPTH] = {};

    void add(Tile& scores, Stage& stage, float factor) {
        float best[2] = {-infinity(), -infinity()}, shrink[2];
        each([&](Place at) { best[at.which_row()] = fmaxf(best[at.which_row()], scores[at]); });
        UNROLL for (int r = 0; r < 2; r++) {
            float higher = fmaxf(peak[r], factor * warp_reduce<4>(best[r], [](float a, float b) { return fmaxf(a, b); }));
            shrink[r] = fast_exp2(peak[r] - higher);
            totals.values[r] *= shrink[r];
            peak[r] = higher;
        }
        each([&](Place at) {
            scores[at] = fast_exp2(fmaf(scores[at], factor, -peak[at.which_row()]));
            totals.add(at, scores[at]);
        });
        Left weights = to_left(scores);
        UNROLL for (int n = 0; n < DEPTH; n++) {
            each([&](Place at) { out[n][at] *= shrink[at.which_row()]; });
            start_ab(out[n], weights, stage.values[n]);
        }
        finish(out);
    }

    float total(int r) const { return warp_sum<4>(totals.values[r]); }
};

// The sums over the spans that have ended. They change only once a span, so they are volatile, which keeps them in local
// memory and leaves the registers to the running softmax.
struct EndedSpans {
    volatile float peak[2], total[2], out[DEPTH][32];
};

// Writes the outputs over all the tiles that walk(use) visits. Calls note(row of the two, log2 of its denominator).
template <class Walk, class Note> inline void attend(Head y, float scale, Walk walk, Note note) {
    PartialSoftmax span;
    EndedSpans ended;
    float total[2];
    auto merge_into_span = [&](int tiles) {
        UNROLL for (int r = 0; r < 2; r++) {
            total[r] = span.total(r);
            if (tiles <= SPAN_PAGES) continue;
            Merge merge(ended.peak[r], span.peak[r]);
            span.peak[r] = merge.peak, total[r] = merge.of(ended.total[r], total[r]);
            UNROLL for (int n = 0; n < DEPTH; n++) {
                each([&](Place at) {
                    if (at.which_row() == r) span.out[n][at] = merge.of(ended.out[n][at.index], span.out[n][at]);
                });
            }
        }
    };
    auto end_span = [&](int tiles) {
        merge_into_span(tiles);
        UNROLL for (int r = 0; r < 2; r++) ended.peak[r] = span.peak[r], ended.total[r] = total[r];
        UNROLL for (int n = 0; n < DEPTH; n++) each([&](Place at) { ended.out[n][at.index] = span.out[n][at]; });
        span = {};
    };
    int tiles = walk([&](Tile& scores, Stage& stage, int done) {
        if (done > 0 && done % SPAN_PAGES == 0) end_span(done);
        span.add(scores, stage, scale * LOG2_E);
    });
    merge_into_span(tiles);

    float inverse[2] = {inverse_total(total[0]), inverse_total(total[1])};
    UNROLL for (int r = 0; r < 2; r++) note(r, span.peak[r] + log2f(total[r]));
    UNROLL for (int n = 0; n < DEPTH; n++) {
        each([&](Place at) { span.out[n][at] *= inverse[at.which_row()]; });
        store(y[n], span.out[n]);
    }
}
