"""The trainer behind `equishard train`. See docs/train.md.

`job` holds the run's settings, `local` starts ranks, and each rank runs `loop` with the engine of one backend.
"""
