"""Huffman codes for bytes in which no sequence repeats. They are Zstandard's, with its search turned down."""

from collections.abc import Sequence

import zstandard

SETTINGS = zstandard.ZstdCompressionParameters(
    format=zstandard.FORMAT_ZSTD1_MAGICLESS,
    strategy=zstandard.STRATEGY_FAST,
    window_log=17,
    hash_log=6,
    min_match=7,
    write_content_size=True,
)


def compress(parts: Sequence[bytes]) -> bytes:
    """Each part gets a table of its own, and a long one several."""
    coder = zstandard.ZstdCompressor(compression_params=SETTINGS).compressobj(size=sum(map(len, parts)))
    written: list[bytes] = []
    for part in parts:
        written += coder.compress(part), coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return b"".join([*written, coder.flush()])


def decompress(data: bytes | memoryview, most: int) -> bytes:
    """The parts, end to end. Raises ValueError unless `data` is one whole frame, of at most `most` bytes."""
    try:
        if zstandard.get_frame_parameters(data, format=SETTINGS.format).content_size > most:
            raise ValueError("too many values")
        return zstandard.ZstdDecompressor(format=SETTINGS.format).decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
