"""Stand-in models, and the refusals that keep a plan from changing a result."""
