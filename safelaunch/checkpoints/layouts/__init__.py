"""Judging a checkpoint from its files alone, without torch and without running a pickle."""
