"""The decoder that mirrors the causal language models of transformers."""
