"""The models' ops as passes over a caller's checked arrays. The operators and `mamba_rt.pytorch` both run them."""
