"""The memory controller: reading it, and making a limited group for the job."""
