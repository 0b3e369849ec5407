"""How the nodes' supervisors reach each other, and agree."""
