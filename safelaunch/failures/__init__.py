"""Evidence, diagnosis, hangs and retries."""
