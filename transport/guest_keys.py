"""The key that an invitation's secret stands for, which both stage 0 and the friend can work out.

Stage 0 trusts a certificate authority with that key, and the friend shows a certificate that the key has signed for
itself. So the links have mutual TLS as with a cluster key, and no friend holds anything that could pass for stage 0 or
for another friend.
"""

import hashlib

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from transport.credentials import LIFETIME, ClusterKey


class GuestKey:
    def __init__(self, secret: bytes) -> None:
        scalar = 1 + int.from_bytes(hashlib.sha256(b"farstage guest" + secret).digest()[:31])  # Under the order.
        self._private = ec.derive_private_key(scalar, ec.SECP256R1())
        self.identity = self._private.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self._authority_name = _name(hashlib.sha256(self.identity).hexdigest()[:16])

    def authority(self) -> bytes:
        return self._certificate(self._authority_name, is_authority=True)

    def credentials(self, stage_0_certificate: bytes) -> ClusterKey:
        private = self._private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return ClusterKey(self._certificate(_name("guest"), is_authority=False), private, stage_0_certificate)

    def _certificate(self, subject: x509.Name, is_authority: bool) -> bytes:
        public = self._private.public_key()
        builder = x509.CertificateBuilder(self._authority_name, subject, public, x509.random_serial_number(), *LIFETIME)
        builder = builder.add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        return builder.sign(self._private, hashes.SHA256()).public_bytes(Encoding.PEM)


def identity_in(certificate: bytes) -> bytes:
    """The public key, whose private half TLS has shown its bearer to hold."""
    public = x509.load_pem_x509_certificate(certificate).public_key()
    return public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
