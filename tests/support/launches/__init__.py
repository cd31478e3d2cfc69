"""Modules whose `record(backend)` compiles programs that between them launch every kernel, at real sizes.

`backend(dtype, **options)` makes a backend that only records.
"""
