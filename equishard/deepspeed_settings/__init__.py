"""Translates a DeepSpeed config into plain settings.

`Plan.from_deepspeed` and `equishard.deepspeed.read_config` are both built on this package, so it cannot import them.
"""
