"""The streams between stages, and a link emulator to put under them."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC reads this on import; its errors reach us as exceptions.
