"""Huffman codes for bytes in which no sequence repeats. They are Zstandard's, with its search turned down."""

from collections.abc import Iterable

import zstandard

SETTINGS = zstandard.ZstdCompressionParameters(
    format=zstandard.FORMAT_ZSTD1_MAGICLESS,
    strategy=zstandard.STRATEGY_FAST,
    window_log=17,
    hash_log=6,
    min_match=7,
    write_content_size=False,
)


def compress(parts: Iterable[bytes]) -> bytes:
    """Each part gets a table of its own, and a long one several."""
    coder = zstandard.ZstdCompressor(compression_params=SETTINGS).compressobj()
    written: list[bytes] = []
    for part in parts:
        written += coder.compress(part), coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*written, coder.flush()])


def decompress(data: bytes | memoryview, most: int) -> bytes:
    """The parts, end to end. Raises ValueError if `data` is damaged, or would give over `most` bytes."""
    decoder = zstandard.ZstdDecompressor(format=zstandard.FORMAT_ZSTD1_MAGICLESS)
    try:
        plain = decoder.stream_reader(data).read(most + 1)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(plain) > most:
        raise ValueError("too many values")
    return plain
