"""A run's checkpoints and output folders."""
