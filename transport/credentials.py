"""The cluster key: one certificate and its private key, which every host both presents and trusts."""

import dataclasses
import datetime
import re
from pathlib import Path

FORMAT = 1
HEADING = "farstage cluster key, format"
NAME = "farstage"  # In the certificate, in place of any host's own.
LIFETIME = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)  # No wrong clock should lock a host out.


@dataclasses.dataclass(frozen=True)
class ClusterKey:
    """`cryptography` is imported only to make or read one, so that a stage alone runs without it."""

    certificate: bytes
    private: bytes = dataclasses.field(repr=False)
    others: bytes = b""  # The certificates that it trusts, where those are not just its own.

    @property
    def trusted(self) -> bytes:
        return self.others or self.certificate

    @staticmethod
    def generate() -> "ClusterKey":
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        private = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, NAME)])
        builder = x509.CertificateBuilder(name, name, private.public_key(), x509.random_serial_number(), *LIFETIME)
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(NAME)]), critical=False)
        return ClusterKey(
            builder.sign(private, hashes.SHA256()).public_bytes(Encoding.PEM),
            private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        )

    @staticmethod
    def read(path: Path) -> "ClusterKey":
        """Raises ValueError with the cause in a few words."""
        from cryptography import x509
        from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_private_key

        try:
            text = path.expanduser().read_text(encoding="utf-8-sig")
        except OSError as error:
            raise ValueError(str(error.strerror).lower()) from None
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as UTF-8, or copy it again") from None
        if "\0" in text:
            raise ValueError("it has zero bytes, so it is not UTF-8 text; save it as UTF-8, or copy it again")
        if not (heading := re.search(rf"{HEADING} (\d+)", text)):
            raise ValueError("it is not a cluster key; make one with `python -m engine.keygen`")
        if int(heading[1]) != FORMAT:
            raise ValueError(f"it has format {heading[1]}, which is from a later release")
        key = ClusterKey(_block(text, "CERTIFICATE"), _block(text, "PRIVATE KEY"))
        try:
            certificate = x509.load_pem_x509_certificate(key.certificate)
            certificate.verify_directly_issued_by(certificate)
            pair = certificate, load_pem_private_key(key.private, None)
            (_,) = {each.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo) for each in pair}
        except (ValueError, TypeError, UnsupportedAlgorithm, InvalidSignature):
            raise ValueError("it is damaged; copy it again") from None
        return key

    @staticmethod
    def is_certificate_of_one(certificate: bytes) -> bool:
        """Whether this certificate, in DER, looks like some cluster key's. It proves nothing."""
        from cryptography import x509

        try:
            return x509.load_der_x509_certificate(certificate).subject.rfc4514_string() == f"CN={NAME}"
        except ValueError:
            return False

    @property
    def text(self) -> str:
        return f"{HEADING} {FORMAT}\n{self.certificate.decode()}{self.private.decode()}"


def _block(text: str, kind: str) -> bytes:
    """However a paste has indented it or ended its lines."""
    first = f"-----BEGIN {kind}-----"
    last = f"-----END {kind}-----"
    lines = text.partition(first)[2].partition(last)[0].split()
    return "\n".join([first, *lines, last, ""]).encode()
