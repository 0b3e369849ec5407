"""The parts that answer the ranks' requests, one subject each."""
