"""Megatron tensor parallelism."""
