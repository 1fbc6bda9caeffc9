"""An invitation's token: stage 0's address, a hash of its certificate, and a secret that gives the friend a key.

Version 1 is `fs1` and then, in base 32, the secret, that hash, the address and a CRC-32 of them. Letters and digits
survive any chat program, and all else in a pasted line is ignored.
"""

import base64
import dataclasses
import hashlib
import re
import ssl
import zlib

from transport.address import HOST_NAME, parse_address

FORMAT = 1
SECRET_BYTES = 16
PIN_BYTES = 16
DAMAGED = "the token is damaged or cut short; ask for the line again, and paste all of it"


@dataclasses.dataclass(frozen=True)
class Token:
    address: str
    pin: bytes
    secret: bytes = dataclasses.field(repr=False)

    @property
    def text(self) -> str:
        body = self.secret + self.pin + self.address.encode()
        body += zlib.crc32(body).to_bytes(4, "little")
        return f"fs{FORMAT}{base64.b32encode(body).decode().rstrip('=').lower()}"

    @staticmethod
    def parse(pasted: str) -> "Token":
        """Raises ValueError with a sentence, which never quotes the token."""
        start = re.search(r"fs(\d)", letters := re.sub("[^a-z0-9]", "", pasted.lower()))
        if not start:
            raise ValueError("that is not a token; paste the line that `farstage serve --invite` printed")
        if int(start[1]) > FORMAT:
            raise ValueError("the token is from a later release of Farstage; upgrade this one")
        code = letters[start.end() :].upper()
        try:
            body = base64.b32decode(code + "=" * (-len(code) % 8))
            address = body[SECRET_BYTES + PIN_BYTES : -4].decode()
            is_whole = zlib.crc32(body[:-4]).to_bytes(4, "little") == body[-4:]
            if not is_whole or not HOST_NAME.fullmatch(parse_address(address)[0]):
                raise ValueError
        except ValueError:
            raise ValueError(DAMAGED) from None
        return Token(address, body[SECRET_BYTES : SECRET_BYTES + PIN_BYTES], body[:SECRET_BYTES])


def pin_of(certificate: bytes) -> bytes:
    """`certificate` is in PEM."""
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.decode())).digest()[:PIN_BYTES]
