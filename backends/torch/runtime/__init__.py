"""The way of a call: its split of the batch, the wrappers that it passes, and the executor of micro-batches."""
