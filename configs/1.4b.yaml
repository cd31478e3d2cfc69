# 26 billion tokens, in steps of half a million.
extends: 130m.yaml
model: {d_model: 2048, n_layer: 48}
train: {steps: 50000, batch_size: 4, accumulate: 64}
optim: {lr: 1e-3}
