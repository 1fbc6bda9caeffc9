"""Each tuned kernel beside its plain JAX reference: C++ for CPUs, in `csrc/`, and Pallas for GPUs and TPUs."""
