"""A loop's census as a graph that stands alone: writing it, and setting it in another process."""
