"""An invitation's token: stage 0's address, a hash of its certificate, and a secret that gives the friend a key.

Version 1 is `fs1` and then, in base 32, the secret, that hash, the address and a CRC-32 of them. Letters and digits
survive any chat program, and all else in a pasted line is ignored.
"""

import base64
import contextlib
import dataclasses
import hashlib
import re
import ssl
import zlib

from transport.address import HOST_NAME, parse_address

FORMAT = 1
SECRET_BYTES = 16
PIN_BYTES = 16
MOST_PASTED = 8192  # Characters.
MOST_LETTERS = 512  # Of a token with the longest name that a host may have.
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
        letters = re.sub("[^a-z0-9]", "", pasted[:MOST_PASTED].lower())
        starts = list(re.finditer(r"fs(\d)", letters))
        if not starts:
            raise ValueError("that is not a token; paste the line that `farstage serve --invite` printed")
        for start in starts:
            if int(start[1]) == FORMAT and (token := _token_at_start(letters[start.end() :])):
                return token
        if int(starts[0][1]) > FORMAT:
            raise ValueError("the token is from a later release of Farstage; upgrade this one")
        raise ValueError(DAMAGED)


def _token_at_start(letters: str) -> Token | None:
    """Other words may follow it, so it ends where its checksum is right."""
    code = re.split("[0189]", letters[:MOST_LETTERS])[0].upper()
    data = base64.b32decode(code + "A" * (-len(code) % 8))[: 5 * len(code) // 8]
    for end in range(SECRET_BYTES + PIN_BYTES, len(data)):
        if zlib.crc32(data[:end]).to_bytes(4, "little") == data[end : end + 4]:
            address = data[SECRET_BYTES + PIN_BYTES : end].decode(errors="replace")
            with contextlib.suppress(ValueError):
                if HOST_NAME.fullmatch(parse_address(address)[0]):
                    return Token(address, data[SECRET_BYTES : SECRET_BYTES + PIN_BYTES], data[:SECRET_BYTES])
    return None


def pin_of(certificate: bytes) -> bytes:
    """`certificate` is in PEM."""
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.decode())).digest()[:PIN_BYTES]
