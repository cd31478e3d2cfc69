# The 130m model with Muon, and a rate that holds and then falls in a straight line.
# The schedule has the proportions that did best in runs of 350 steps. Scale it with train.steps.
extends: 130m.yaml
optim:
  method: muon
  momentum: 0.9
  warmup_steps: 270
  decay_steps: 3840
