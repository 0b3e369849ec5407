"""A drop-in for `accelerate launch` that keeps training jobs alive when host RAM runs out."""
