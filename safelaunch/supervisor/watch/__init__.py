"""What watches a running attempt, and gathers the evidence of how it ended."""
