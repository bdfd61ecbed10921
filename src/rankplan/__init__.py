"""Split a large model over a GPU cluster, place every rank, and launch it that way."""
