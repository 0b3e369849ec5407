"""How the supervisors of a job's nodes reach each other, and come to one answer."""
