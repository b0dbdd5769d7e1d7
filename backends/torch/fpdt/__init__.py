"""Ulysses and FPDT: attention, blocks and loss, one chunk of the sequence at a time."""
