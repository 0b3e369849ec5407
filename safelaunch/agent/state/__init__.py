"""The census of training state: what training has changed, saved with a checkpoint and put back."""
