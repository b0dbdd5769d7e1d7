"""Every causal family of transformers, shrunk, under each way of splitting it. `docs/families.md` is its output."""
