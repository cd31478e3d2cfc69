"""From the user's files to batches.

Text: `listing` finds the files, `text` decodes them, `records` splits them, and `sources` makes documents of that.
`formats` says what a record means, and `marking` which of its tokens are learned. `token_files` and `corpus` keep the
tokens. `batches` cuts windows, `whole` packs examples, and `mixture` mixes those.

Floats come from `arrays` or `tables`.
"""
