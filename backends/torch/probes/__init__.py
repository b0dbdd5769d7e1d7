"""Checks by behaviour, on stand-ins of a model. `driver.py` runs each trial."""
