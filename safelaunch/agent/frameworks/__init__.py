"""One adapter for each way to write a training loop, behind the interface in adapter.py."""
