"""The trainer behind `equishard train`. See docs/train.md.

`job` holds the run's settings, `local` starts ranks, and each rank goes through `setup` and `loop` with the engine
of one backend. `checkpoints` and `health` keep the run's work safe, and `inherit` and `resume` continue it.
"""
