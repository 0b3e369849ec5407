"""The attempt loop, the process tree, and the answers to the ranks' requests."""
