"""Weights that stay quantised, and are decoded for each product."""
