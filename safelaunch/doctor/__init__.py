"""What this machine allows, and how to get more."""
