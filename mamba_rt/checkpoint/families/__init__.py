"""A file for each family of checkpoints. It maps their config keys and tensor names onto our blocks."""
