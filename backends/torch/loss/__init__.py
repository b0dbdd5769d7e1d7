"""The losses that we compute: their targets, the tiled cross-entropy, and the balancing loss."""
