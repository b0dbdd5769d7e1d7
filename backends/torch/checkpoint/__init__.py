"""Sharded checkpoints, Hugging Face models in and out, and DeepSpeed's checkpoints."""
