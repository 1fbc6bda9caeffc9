"""The fixed sizes that the kernels and the scheduler agree on. Importing them does not import JAX."""

PAGE_SIZE = 16  # Slots in a page; `kPage` in the C++.
MAX_BRANCH = 32  # A row's ancestors, itself included, that may lie outside its pages.
MAX_BIASES = 1024  # Entries of one request's `logit_bias`.
MAX_TOP_LOGPROBS = 20
NUM_ALTERNATIVES = 3  # The tokens that a drafter offers besides its first choice.


def mask_words(vocabulary: int) -> int:
    """The 32-bit words of a mask that has a bit for each token."""
    return -(-vocabulary // 32)


# Residual features that share an int8 scale. A few are hundreds of times the rest, and spoil only their own.
RESIDUAL_GROUP = 32

# A tape's places, besides the states of the pool, which count from 0. See `models/kernels/tape.py`.
NO_PLACE = -1
FIRST_TEMPORARY = -2  # The others follow downward.
TEMPORARIES = 10  # Enough for any tree of under 2 ** 10 entries.
