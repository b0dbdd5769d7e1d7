"""Other libraries' trainers under a plan. Each module imports its library."""
