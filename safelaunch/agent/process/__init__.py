"""A process of the job: its start and end, its signals, and its stacks."""
