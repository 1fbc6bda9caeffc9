"""The checkpoint's tokenizer, and the bytes that each token stands for."""

import functools
import json
import re
import secrets
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Self

import tokenizers

from models.errors import ModelError

if TYPE_CHECKING:  # It brings in JAX, which the processes of grammars do without.
    from models.checkpoint.checkpoint import Checkpoint


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others, in order, as U+0100 onward."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


ALPHABET = _byte_alphabet()
TAG = re.compile(r"[<\[\]]\S+[>\[\]]")  # An added token of this shape is markup, even if it is not called special.


def _matched_before_normalising(source: str, markup: Collection[str]) -> str:
    fields = json.loads(source)
    for token in fields["added_tokens"]:
        if token["content"] in markup:
            token["normalized"] = False
    return json.dumps(fields, ensure_ascii=False)


class Tokenizer:
    def __init__(self, checkpoint: "Checkpoint") -> None:
        origin = checkpoint.origin("tokenizer.json")
        text = checkpoint.text("tokenizer.json")
        if text is None:
            raise ModelError(f"{origin} is missing")
        try:
            self._load(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{origin} is not a tokenizer: {error}") from None

    @classmethod
    def from_text(cls, source: str) -> Self:
        """From another's `source`."""
        tokenizer = cls.__new__(cls)
        tokenizer._load(source)
        return tokenizer

    def _load(self, source: str) -> None:
        self._inner = tokenizers.Tokenizer.from_str(source)
        self._added = self._inner.get_added_tokens_decoder()
        markup = [token for token in self._added.values() if token.special or TAG.fullmatch(token.content)]
        self.markup = {token.content for token in markup if len(token.content) > 1}
        if any(token.normalized for token in markup):
            source = _matched_before_normalising(source, self.markup)
            self._inner = tokenizers.Tokenizer.from_str(source)
        self.source = source

        # Put within markup, it keeps that from being read as its token, and then vanishes. No text holds it by chance.
        self.joint = secrets.token_hex(8)
        steps = [tokenizers.normalizers.Replace(self.joint, ""), self._inner.normalizer]
        self._inner.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        self._inner.no_truncation()
        self._inner.no_padding()
        decoder = self._inner.decoder
        self._byte_level = decoder is not None and "ByteLevel" in json.dumps(json.loads(decoder.__getstate__()))
        self.token_bytes = functools.cache(self._token_bytes)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call lets go of the GIL, so a long prompt does not stall the engine's thread.
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    @functools.cached_property
    def around_text(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special_tokens` puts before a text, and after it."""
        encoding = self._inner.encode("a", add_special_tokens=True)
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def added_tokens(self) -> list[int]:
        return list(self._added)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def _token_bytes(self, token: int) -> bytes:
        piece: str = self._inner.id_to_token(token) or ""  # A model may have more rows than its tokenizer has tokens.
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return bytes(map(ALPHABET.__getitem__, piece)) if ALPHABET.keys() >= set(piece) else piece.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()
