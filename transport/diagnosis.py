"""Finds out why a handshake failed, by looking at the port again.

gRPC reports a missing key, a wrong key, a tunnel that leads nowhere and a web server in much the same words.
"""

import socket
import ssl
from collections.abc import Callable

from transport.address import parse_address
from transport.credentials import NAME, ClusterKey

# What a gRPC client starts with: HTTP/2's preface, and an empty frame of settings.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
NO_SETTINGS = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
EXPECTED_LOOK = "farstage-look"
SAME_KEY = "give every host the same --cluster-key"


def diagnose(address: str, key: ClusterKey | None, timeout: float, answers_without_key: Callable[[], bool]) -> str:
    """The cause, as a sentence about whatever is at `address`."""
    target = parse_address(address)
    try:
        certificate = certificate_at(target, timeout)
        if certificate:
            return _about_certificate(certificate, key)
        if key and answers_without_key():
            return f"it was started without a cluster key, and this host has one; {SAME_KEY}"
        return _about_first_bytes(_first_bytes(target, timeout))
    except TimeoutError:
        return "it takes the connection, and does not answer"
    except OSError as error:
        return (error.strerror or "the connection closed").lower()


def certificate_at(target: tuple[str, int], timeout: float, is_expected: bool = False) -> bytes | None:
    """The one that it presents, if it speaks TLS. Nothing is trusted on this connection, and nothing is sent.

    A look that `is_expected` says so in its hello, and is then not logged as a stranger's.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2", EXPECTED_LOOK] if is_expected else ["h2"])
    with socket.create_connection(target, timeout) as connection:
        try:
            with context.wrap_socket(connection, server_hostname=NAME) as secured:
                return secured.getpeercert(binary_form=True)
        except OSError:
            return None


def _about_certificate(certificate: bytes, key: ClusterKey | None) -> str:
    if not ClusterKey.is_certificate_of_one(certificate):
        return "another program has that port: it speaks TLS, with a certificate that is no cluster key's"
    if not key:
        return f"it wants a cluster key, and this host was started without one; {SAME_KEY}"
    if certificate != ssl.PEM_cert_to_DER_cert(key.trusted.decode()):
        return f"it has another cluster key; {SAME_KEY}"
    return "the connection broke during the TLS handshake, though it has our cluster key"


def _first_bytes(target: tuple[str, int], timeout: float) -> bytes:
    """Of its answer to a gRPC client in the clear."""
    with socket.create_connection(target, timeout) as connection:
        try:
            connection.sendall(HTTP2_PREFACE + NO_SETTINGS)
            return connection.recv(64)
        except ConnectionError:
            return b""


def _about_first_bytes(data: bytes) -> str:
    if not data:
        return "it closes the connection without a word, as a tunnel does when nothing listens at its far end"
    if data.startswith((b"HTTP/", b"<")):
        return "another program has that port: it speaks HTTP"
    if data.startswith(b"SSH-"):
        return "another program has that port: it speaks SSH"
    if data[3:9] == NO_SETTINGS[3:]:
        return "it speaks HTTP/2 in the clear, and did not answer as Farstage does"
    return "another program has that port"
