"""The backends. Each is imported on its own, and neither imports the other."""
