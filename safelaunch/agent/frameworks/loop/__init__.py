"""Hand-written loops: following their steps and saves, and saving and resuming them ourselves."""
