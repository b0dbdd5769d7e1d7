"""The calls that users make. `sharding.py` applies the transforms in order."""
