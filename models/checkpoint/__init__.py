"""Finding a checkpoint, and reading a range of its layers."""
