"""The supervisor's view of the job's processes: their connections, places and progress."""
