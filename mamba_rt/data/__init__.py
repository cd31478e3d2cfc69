"""From the user's files to batches.

Text: `listing` finds the files, `text` decodes them, `records` splits them, `sources` makes documents of that,
`token_files` and `corpus` keep the tokens, and `batches` cuts windows. Floats come from `arrays` or `tables`.
"""
