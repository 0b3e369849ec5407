"""One copy of the weights per node, and turns at loading."""
