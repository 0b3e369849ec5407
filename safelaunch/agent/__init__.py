"""Runs inside the job's Python processes. Imports only the standard library and the protocol."""
