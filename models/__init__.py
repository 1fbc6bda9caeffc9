"""Model families, their checkpoints and their kernels.

Axes, in every annotation:

    rows      the rows of a window, padded to its bucket
    hidden    the residual stream            vocab    the vocabulary
    inputs    a matrix's input features      outputs  its output features
    heads     attention heads                size     one head's features
    layers    a stage's layers               pairs    one head's rotated pairs
    pages     the KV pool's pages            page     the slots of one page
    slots     all slots of the pool          lanes    the sequences that may run at once
    experts   a layer's experts              picks    the experts chosen for one row

Activations are float32. On the CPU, weights and KV in bfloat16 are held as their uint16 bits, because XLA's
CPU back end converts a whole bfloat16 array to float32 in order to index or update a part of it.
"""
