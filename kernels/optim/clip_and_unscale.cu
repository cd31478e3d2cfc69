// From the gradients' squares, decides whether this update happens and how far it is clipped.
#include "optim/status.cuh"

extern "C" __global__ void __launch_bounds__(256)
clip_and_unscale(Vector<Status> statuses, Vector<float> loss_scale, Vector<float> partials, int count, float max_norm,
                int growth_interval) {
    wait_for_inputs();
    float sum = 0.f;
    for (int i = threadIdx.x; i < count; i += 256) sum += partials[i];
    sum = block_sum<256>(sum);
    if (threadIdx.x > 0) return;

    Status& status = statuses[0];
    float norm = sqrtf(sum) / loss_scale[0];
    bool finite = norm < infinity();
    float clip = max_norm > 0.f ? fminf(1.f, max_norm / (norm + 1e-6f)) : 1.f;
    status.gradient_norm = norm;
    status.gradient_factor = finite ? clip / loss_scale[0] : 0.f;
    (finite ? status.updates : status.skipped) += 1;
    status.clean_run = finite ? status.clean_run + 1 : 0;
    if (growth_interval > 0 && !finite) loss_scale[0] = fmaxf(loss_scale[0] / 2, 1.f);
    if (growth_interval > 0 && status.clean_run == growth_interval) loss_scale[0] *= 2, status.clean_run = 0;
}

LAUNCH(256, 0)
