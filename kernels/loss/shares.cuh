// The cross-entropy with no logits in memory, for bf16 on Hopper. The logits' gradient is (softmax - onehot) * weight.
//
// The head's GEMM cannot know a row's total, so it writes "shares", exp(logit - reference), with a reference chosen for
// each row beforehand. bf16 has the range for that. The total then only scales the row, and that factor moves to the
// narrow side of the two backward GEMMs:
//
//     loss_references    reference = roughly the target's logit + HEADROOM
//     loss_wgmma         the shares, each group's Mass, and the target's exact logit
//     loss_finish        the loss; the target's share -= total; factor = weight / total; features * factor
//     scale_rows         d_features = (shares @ head) * factor
//
// The loss is always exact. The gradient is too, until a logit lies HEADROOM + CEILING above the target's. Beyond that,
// the groups that are over this limit count as if their tops were at it.
#pragma once
#include "layers/log_softmax.cuh"

constexpr float HEADROOM = 60.f, CEILING = 55.f;

// From exp(logit - top) to a share.
inline float share_factor(float top, float reference) { return fast_exp(fminf(top - reference, CEILING)); }
