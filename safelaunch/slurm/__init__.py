"""The allocation, the time limit and requeues."""
