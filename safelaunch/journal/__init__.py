"""A run's records, what they add up to, and which run a launch belongs to."""
