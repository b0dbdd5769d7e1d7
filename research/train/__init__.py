"""The trainer behind `equishard train`. See docs/train.md.

`job` holds what was asked for, `local` starts ranks, and each rank runs `loop` with the engine of one backend.
"""
