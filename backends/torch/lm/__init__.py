"""Causal language models from transformers: the global loss, and the way into Ulysses and FPDT."""
