"""Process groups, collectives, control messages and launching."""
