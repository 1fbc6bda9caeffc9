"""`HOST:PORT`, with an IPv6 host in brackets; and the id of a worker that has no address."""

import ipaddress
import os
import re
import socket

WORKER_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")  # With no colon, it cannot be taken for an address.
HOST_NAME = re.compile(r"[A-Za-z0-9_:][A-Za-z0-9._:-]{0,252}")  # Or an address of either IP version.
MOST_WORKERS = 64  # That may be joined to one stage 0.


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or (":" in host and not bracketed) or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def own_address(toward: str) -> str:
    """This machine's address on its route to another. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = min(socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM))  # IPv4 if it has one.
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def how_far_it_reaches(host: str) -> str:
    """A sentence, if not everyone on the internet can reach this host. Empty for any other name."""
    if is_loopback(host):
        return f"{host} leads only to the machine that dials it"
    try:
        is_private = not ipaddress.ip_address(host).is_global
    except ValueError:
        is_private = "." not in host or host.endswith((".local", ".lan"))
    return f"{host} is a private address, which works only within its own network or VPN" if is_private else ""


def listen_on(host: str, port: int) -> socket.socket:
    """Raises ValueError with the cause in a few words."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OverflowError:
        raise ValueError("a port is between 0 and 65535") from None
    except OSError as error:
        known = error.errno and error.errno > 0
        raise ValueError(os.strerror(error.errno or 0).lower() if known else "the name does not resolve") from None
