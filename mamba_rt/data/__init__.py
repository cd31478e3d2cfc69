"""From the user's files to batches: `sources` reads text, `corpus` keeps tokens, `batches` cuts windows."""
