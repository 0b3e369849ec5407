"""A Trainer's evaluation: keeping what it gathers out of host RAM, and knowing what it needs."""
