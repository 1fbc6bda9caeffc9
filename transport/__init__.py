"""The streams between stages, and a link emulator to put under them."""
