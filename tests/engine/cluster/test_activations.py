import contextlib
import lzma

import jax
import numpy as np
import pytest

from engine import SettingsError, huffman
from engine.activations import DTYPES, compress, decode, decompress, encode, widened
from engine.cluster.compact import CompactCoder, to_grid
from engine.cluster.streams import LANES, PREDICTED, Streams
from engine.cluster.work_frames import Encoding, RowCoder, RowFormat, WorkCoder, choose_encoding
from engine.config.settings import Settings
from engine.stage.assignment import Assignment
from engine.stage.packed_window import MalformedWindowError
from engine.stage.packer import Packer
from engine.window import Window
from models.kernels.residual import round_residual
from tests.helpers import Stages, chain, random_tokens
from transport.emulator import Link


def heavy_tailed(rows, hidden):
    """As a residual stream is: some features are far larger than the rest."""
    generator = np.random.default_rng(0)
    return (generator.normal(size=(rows, hidden)) * generator.lognormal(size=hidden)).astype(np.float32)


def packed(rows):
    window = Window(1, [chain(random_tokens(rows), 0, [0, 1, 2, 3])])
    return Packer(Assignment(range(1), "float32", 8, 2, 100), 300).pack(window).packed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [0, 4, 4000])
def test_compression_keeps_any_bits(dtype, count):
    data = np.random.default_rng(0).bytes(count)
    assert decompress(compress(data, dtype), count, dtype) == data


@pytest.mark.parametrize(("dtype", "share"), [("lossless", 0.86), ("bfloat16", 0.72), ("int8", 0.9)])
def test_padded_rows_shrink_no_more_than_real_ones(dtype, share):
    real = heavy_tailed(569, 576)
    plain = encode(real, dtype)
    padded = encode(widened(real[:64], 5120 - 576), dtype)  # As many bytes.
    real_share = len(compress(plain, dtype)) / len(plain)
    assert real_share - 0.01 < len(compress(padded, dtype)) / len(padded) < share
    # A coder that looks for repeats finds no more in the padding.
    assert len(lzma.compress(padded[-100_000:])) > 0.97 * len(lzma.compress(plain[-100_000:]))


def test_a_frame_gives_back_its_rows_without_their_padding():
    x = heavy_tailed(5, 100)
    coder = WorkCoder(RowFormat(hidden=60))
    work = coder.write(packed(5), x, [], Encoding(compressed=True, padding=900)).work
    assert len(work.activations) > 5 * 960 * 3
    assert coder.read(work, width=100)[1].tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", ["int8", "compact"])
def test_damaged_or_swelling_activations_are_malformed(dtype):
    rows = RowFormat(hidden=64)
    sound = WorkCoder(rows).write(packed(2), heavy_tailed(2, 64), [], Encoding(dtype, compressed=True)).work
    data = sound.activations
    swelling = huffman.compress([bytes(1 << 20)])
    damage = [{"activations": own} for own in (data[:-1], data[:-9], data + b"x", b"\xff" * 99, swelling)]
    for fields in [*damage, {"padding": 32}, {"padding": 2**32 - 1}, {"dtype": "lossless"}]:
        work = type(sound)()
        work.CopyFrom(sound)
        work.MergeFrom(type(sound)(**fields))
        with pytest.raises(MalformedWindowError):
            WorkCoder(rows).read(work, width=64)


def test_stage_0_chooses_the_narrowest_exact_type_and_compresses_for_far_or_slow_links():
    def chosen(link, residual_dtype="float32", **fields):
        assignment = Assignment(range(1), "bfloat16", 8, 2, 100, residual_dtype=residual_dtype)
        return choose_encoding(Settings(local_stages=2, **fields), assignment, hidden=100, links=[link])

    assert chosen(Link(0.3, mbps=900)) == ("lossless", False, 0)
    assert chosen(Link(0.3, mbps=90)).compressed
    assert chosen(Link(25), residual_dtype="bfloat16", link_row_width=500) == ("bfloat16", True, 400)
    assert chosen(Link(25), residual_dtype="bfloat16", wire_dtype="int8").dtype == "int8"
    with pytest.raises(SettingsError, match="can only widen"):
        chosen(Link(), link_row_width=99)


def through_compact(x, sizes):
    sender, receiver = CompactCoder(x.shape[1]), CompactCoder(x.shape[1])
    windows = np.split(x, np.cumsum(sizes))
    sent = [sender.encode(window) for window in windows]
    rows = [receiver.decode(data, len(window)) for data, window in zip(sent, windows, strict=True)]
    return np.vstack(rows), sum(map(len, sent))


@pytest.mark.parametrize("seed", range(5))
def test_a_compact_row_depends_on_no_other_row(seed):
    generator = np.random.default_rng(seed)
    x = (heavy_tailed(700, 70) + 3) * np.logspace(-25, 25, 700, dtype=np.float32)[:, None]
    x[1] = 0
    x[2, :60] = 0
    x[3, 5] *= 1e9
    x = generator.permutation(x)
    codes, steps = to_grid(x)
    received, _ = through_compact(x, generator.integers(0, 60, 12))
    assert received.tobytes() == through_compact(x, [])[0].tobytes()
    np.testing.assert_array_equal(received, codes * steps)
    assert (np.abs(received - x) <= 0.6 * steps).all()


def test_compact_learns_the_channels_and_carries_a_fault_across():
    generator = np.random.default_rng(0)
    x = (generator.normal(size=(600, 1024)) + 4 * generator.normal(size=1024)).astype(np.float32)
    x[7, 3], x[8, 900] = np.inf, np.nan
    received, size = through_compact(x, [64] * 9)
    assert np.flatnonzero(np.isnan(received).all(axis=1)).tolist() == [7, 8]
    assert 8 * size / x.size < 3  # Unless the means are taken off, these codes need 4.6 bits.


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 2**-8), ("int8", 2**-7)])
def test_a_rounded_residual_crosses_a_link_bit_for_bit(dtype, error):
    x = heavy_tailed(2000, 70) * np.logspace(-20, 20, 2000, dtype=np.float32)[:, None]
    x[0] = 0
    rounded = np.asarray(jax.jit(round_residual, static_argnums=1)(x, dtype))
    assert decode(encode(rounded, dtype), *x.shape, dtype).tobytes() == rounded.tobytes()
    assert (np.abs(rounded - x).max(axis=1) <= error * np.abs(x).max(axis=1)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_with_a_rounded_residual_neither_the_cut_nor_the_window_changes_a_row(checkpoint, cache_dir, dtype):
    folder = checkpoint("llama")[1]
    whole = Stages(folder, cache_dir, residual_dtype=dtype)
    split = Stages(folder, cache_dir, cuts=[1], residual_dtype=dtype)
    collect = split.stages[0].collect

    def over_the_link(submitted):
        output = collect(submitted)
        return output._replace(x=decode(encode(output.x, dtype), *output.x.shape, dtype))

    split.stages[0].collect = over_the_link
    tokens = random_tokens(30)
    np.testing.assert_array_equal(split.top(tokens, [1, 7, 22]), whole.top(tokens, [30]))


PREDICTING = pytest.mark.parametrize("dtype", ["bfloat16", "compact"])


def four_streams(rows, width, noise):
    """Each is one shared vector, at a scale that differs by row, and noise of its own."""
    generator = np.random.default_rng(1)
    shared = generator.normal(size=(rows, 1, width)) * generator.uniform(0.3, 2, (rows, 4, 1))
    streams = (shared + noise * generator.normal(size=(rows, 4, width))) * generator.lognormal(size=width)
    return streams.reshape(rows, -1).astype(np.float32)


def over_a_link(x, streams, encoding, sizes=(), summed=0):
    rows = RowFormat(x.shape[1] - summed, streams=streams)
    sender, receiver = WorkCoder(rows), WorkCoder(rows)
    sent = [
        sender.write(packed(len(part)), part, [], encoding).work for part in np.split(x, np.cumsum(sizes, dtype=int))
    ]
    received = b"".join(receiver.read(work, x.shape[1])[1].tobytes() for work in sent)
    return received, 8 * sum(len(work.activations) for work in sent) / x.size


@pytest.mark.parametrize("dtype", [*DTYPES, "compact"])
@pytest.mark.parametrize(("compressed", "padding", "summed"), [(True, 0, 0), (True, 77, 50), (False, 77, 0)])
def test_prediction_between_streams_changes_no_value(dtype, compressed, padding, summed):
    generator = np.random.default_rng(0)
    x = four_streams(90, 300, noise=0.02) * np.logspace(-40, 35, 90).astype(np.float32)[:, None]
    x[40], x[41, :300], x[42, 300:] = 0, -0.0, np.tile(x[42, :300], 3)
    x[43, 0], x[44, 301], x[45, 1199], x[46, 7], x[47, :300] = np.inf, -np.inf, np.nan, 3e38, x[47, :300] * 1e-6
    x[48:52] = generator.normal(size=(4, 1200))
    x[52] = np.frombuffer(generator.bytes(4800), np.float32)
    x = generator.permutation(np.hstack([x, x[:, :summed]]))
    with np.errstate(all="ignore"):
        one, four = (over_a_link(x, n, Encoding(dtype, compressed, padding), [1, 40, 3], summed) for n in (1, 4))
    assert four[0] == one[0]
    assert (four[1] < one[1]) == (dtype == "compact" or (dtype == "bfloat16" and compressed))


@PREDICTING
@pytest.mark.parametrize("sizes", [[], [1] * 39])
def test_like_streams_take_fewer_bits_and_unlike_ones_hardly_more(dtype, sizes):
    def saved(x):
        one, four = (over_a_link(x, n, Encoding(dtype, compressed=True), sizes)[1] for n in (1, 4))
        return one - four

    alike = four_streams(40, 2048, noise=0.02)
    alike[:, 0] *= 1e4  # A huge channel that is not shared must not decide the fit.
    assert saved(alike) > 1.5
    assert saved(four_streams(40, 2048, noise=1e3)) > -0.03


def test_compact_keeps_its_means_where_streams_share_nothing_else():
    generator = np.random.default_rng(0)
    x = (generator.normal(size=(96, 2048)) + np.tile(4 * generator.normal(size=512), 4)).astype(np.float32)
    one, four = (over_a_link(x, n, Encoding("compact"), [32, 32])[1] for n in (1, 4))
    assert four < one + 0.03


@PREDICTING
def test_no_rows_of_streams_cross_a_link(dtype):
    encoding, layout = Encoding(dtype, compressed=True), Streams(4, 16)
    data = RowCoder(layout).encode(np.zeros((0, 64), np.float32), encoding)
    assert RowCoder(layout).decode(data, (0, 64), encoding).shape == (0, 64)


def test_a_prediction_rounds_each_product_and_sum_by_itself():
    x = four_streams(8, 100, noise=1)
    weights = np.random.default_rng(0).integers(-(2**15), 2**15, (8, 6), np.int16)
    expected = np.zeros((8, 100), np.float32)
    for stream, weight in zip(np.split(x.astype(np.float64), 4, axis=1), weights.T[3:], strict=False):
        product = (stream * weight[:, None] / 1024).astype(np.float32)
        expected = (expected.astype(np.float64) + product).astype(np.float32)
    assert Streams(4, 100).predict(x, weights, 3).tobytes() == expected.tobytes()


@PREDICTING
def test_damaged_or_swelling_streams_are_malformed(dtype):
    def read(data, shape=(3, 1024)):
        return RowCoder(layout).decode(data, shape, encoding)

    encoding, layout = Encoding(dtype, compressed=True), Streams(4, 256)
    data = RowCoder(layout).encode(four_streams(3, 256, noise=0.02), encoding)
    mark = PREDICTED if dtype == "bfloat16" else b""
    plain = huffman.decompress(data.removeprefix(mark), 1 << 20)
    contents = b"", plain[:-1], plain + b"x", b"\xff" * 4 * LANES, bytes(1 << 20)
    for damaged in b"", b"\2" + data[1:], data[:-1], data + b"x", *(mark + huffman.compress([c]) for c in contents):
        with pytest.raises(MalformedWindowError):
            read(damaged)
    for shape in (0, 1024), (2, 1024), (4, 1024), (3, 1025):
        with pytest.raises(MalformedWindowError):
            read(data, shape)
    generator = np.random.default_rng(0)
    for places in [slice(4 * LANES), slice(-48, None), slice(None)] * 50:  # Sizes, weights and anything.
        changed = np.frombuffer(plain, np.uint8).copy()
        changed[generator.choice(np.arange(len(plain))[places], 2)] = generator.integers(256, size=2)
        with contextlib.suppress(MalformedWindowError):
            assert read(mark + huffman.compress([changed.tobytes()])).shape == (3, 1024)
