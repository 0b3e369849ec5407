"""What the ranks are told about saving and resuming, during one attempt."""
