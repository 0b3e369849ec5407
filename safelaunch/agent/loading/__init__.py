"""Loading models: one shared copy of the weights a node where that can be had, else turns."""
