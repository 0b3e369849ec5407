"""Decisions, as pure functions, and the values that they decide from."""
