# 7 billion tokens, in steps of half a million.
extends: 130m.yaml
model: {d_model: 1024, n_layer: 48}
train: {steps: 13500, batch_size: 8, accumulate: 32}
optim: {lr: 1.5e-3}
