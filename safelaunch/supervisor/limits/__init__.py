"""The job's limits on RAM and swap."""
