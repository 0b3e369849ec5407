"""The estimate of host RAM, and its advice."""
