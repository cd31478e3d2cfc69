"""The extra ops in NumPy."""
