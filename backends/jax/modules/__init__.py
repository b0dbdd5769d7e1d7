"""Modules of the user's own under a plan."""
