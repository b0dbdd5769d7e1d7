"""Refusals that keep a plan from changing a result."""
