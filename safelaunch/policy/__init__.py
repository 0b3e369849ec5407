"""Pure functions that decide, and the frozen values that they decide from."""
