"""Each tuned CPU kernel beside its plain JAX reference. The C++ is in `csrc/`."""
