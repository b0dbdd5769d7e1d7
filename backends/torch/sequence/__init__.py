"""Ulysses and FPDT. Read `ulysses.py`, then `chunked.py` with `store.py`, then `stack.py`."""
