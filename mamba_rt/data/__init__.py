"""From the user's files to batches: `sources` reads text, `corpus` keeps tokens, `batches` cuts windows.

`arrays` does all three for sequences of floats.
"""
