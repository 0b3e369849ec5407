"""What the user asked to run: the command line, config files and the model's size."""
