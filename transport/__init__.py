"""The streams between stages, and a link emulator to put under them."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC reads this on import; its errors reach us as exceptions.
# gRPC's default, c-ares, asks DNS servers itself, and so misses the names of a VPN, of mDNS or of LDAP.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
