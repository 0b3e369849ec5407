"""Find, verify, keep and set aside checkpoints, without torch and without running a pickle."""
