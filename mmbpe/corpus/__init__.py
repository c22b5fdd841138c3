"""Reading: inputs become sources, sources are cut into pieces, and pieces give batches.

    listing, layout ─▶ Source ─▶ Format.split ─▶ Piece ─▶ Format.read ─▶ Steps ─▶ Batch

Whatever does not reach a batch is entered in an `Account`, under a reason.
"""
