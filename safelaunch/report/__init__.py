"""What happened in a run, as text, JSON and a page."""
