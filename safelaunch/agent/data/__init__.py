"""The training data: its loaders, and whether it is what an earlier attempt trained on."""
