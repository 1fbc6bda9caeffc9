"""GGUF files, seen as the checkpoint that they were converted from."""
