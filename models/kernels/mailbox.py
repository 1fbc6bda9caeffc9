"""What a card and the CPU's experts agree on. `csrc/letter.h` describes a letter."""

LETTER_HEADER_BYTES = 512
LETTER_ALIGNMENT = 128

# A layer's *ticket* is a few 64-bit numbers, in an array on its device. They are not part of the compiled program,
# which is therefore the same on every device and in every run.
ADDRESS_BYTES = 8
LAYER = 0  # Its number among those in RAM.
MAILBOX = 1  # The address of its device's letters.
FIRST_PLANE = 2  # From here on, the address of each plane of each matrix. Addresses are as the card sees them.


def letter_bytes(hidden: int) -> int:
    return LETTER_HEADER_BYTES + 4 * hidden + -4 * hidden % LETTER_ALIGNMENT
