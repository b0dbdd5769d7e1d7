"""`equishard bench`: ours beside each installed peer. `workloads.py` lists what runs and what it should reach."""
