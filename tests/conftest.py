import os

# The suite runs a process for each core, and its matrices are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
