"""The remedy table, and its rows by subject."""
