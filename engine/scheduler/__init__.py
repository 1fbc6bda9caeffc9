"""Sequences, pages and windows in flight. No JAX, no sockets, and no clock of its own."""
