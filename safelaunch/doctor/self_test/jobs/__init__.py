"""The self-test's scripts. They run in processes of their own, and import torch."""
