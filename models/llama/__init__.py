"""Llama, for small real models: the default, and drafters."""
