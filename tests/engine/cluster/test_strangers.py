"""A worker with a cluster key, and all that may be sent to it."""

import contextlib
import random
import stat

import grpc
import jax
import numpy as np
import pytest

from engine import Engine, Sampling, SettingsError, StageError
from engine.cluster import codec
from engine.cluster.work_frames import RowFormat, WorkCoder
from engine.cluster.worker import Worker
from engine.config.settings import HostSettings, read_key
from engine.stage import outputs
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.model_runner import ModelRunner
from engine.stage.packed_window import PackedWindow
from engine.stage.packer import Packer
from engine.window import LaneSettings, Segment, Window
from tests import tiny
from tests.helpers import PATIENCE, Process, finish, run_module, wait_for
from transport import stage_pb2 as pb
from transport.credentials import NAME, ClusterKey
from transport.stream import LinkError
from transport.streams import PROTOCOL, SERVICE, dial

GREEDY = Sampling(temperature=0, max_tokens=26)


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    assert run_module("engine.keygen", path).returncode == 0
    return path


def test_a_key_is_its_owners_alone_and_is_never_overwritten(key_file):
    before, again = key_file.read_text(), run_module("engine.keygen", key_file)
    assert (stat.S_IMODE(key_file.stat().st_mode), again.returncode, key_file.read_text()) == (0o600, 1, before)


def test_a_key_reads_however_it_was_pasted_and_a_damaged_one_is_named(key_file, tmp_path):
    text, copy = key_file.read_text(), tmp_path / "copy"
    copy.write_text(text.replace("\n", " \r\n  "), "utf-8-sig")
    assert ClusterKey.read(copy) == ClusterKey.read(key_file)
    for encoding in "utf-16", "utf-16-le":
        copy.write_text(text, encoding)
        with pytest.raises(ValueError, match="not UTF-8 text; save it as UTF-8"):
            ClusterKey.read(copy)
    mixed = ClusterKey(ClusterKey.read(key_file).certificate, ClusterKey.generate().private).text
    for damaged, words in (
        (text[:-99], "damaged"),
        (mixed, "damaged"),
        ("a", "not a"),
        (text.replace(" 1", " 2"), "later"),
    ):
        copy.write_text(damaged)
        with pytest.raises(SettingsError, match=words):
            read_key(HostSettings(cluster_key=copy))


def test_strangers_are_refused_while_service_goes_on(alphabet_model, cache_dir, key_file):
    def strangers():
        for wrong, words in (ClusterKey.generate(), "it has another cluster key"), (None, "it wants a cluster key"):
            with pytest.raises(LinkError, match=words):
                dial(address, pb.Open(), None, wrong)
        with pytest.raises(LinkError, match="same Farstage release"):
            dial(address, pb.Open(protocol=PROTOCOL + 1), None, key)
        assert call(key.private, key.certificate) == ["a stream must start with Open"]
        other = ClusterKey.generate()
        for presented in (None, None), (other.private, other.certificate):  # They trust the worker; it does not them.
            with pytest.raises(grpc.RpcError):
                call(*presented)

    def call(*presented):
        options = [("grpc.ssl_target_name_override", NAME), ("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(
            address, grpc.ssl_channel_credentials(key.certificate, *presented), options
        ) as channel:
            connect = channel.stream_stream(f"/{SERVICE}/Connect", pb.Frame.SerializeToString, pb.Frame.FromString)
            return [frame.failure.reason for frame in connect(iter([pb.Frame(work=pb.Work())]), timeout=PATIENCE)]

    common, key = ("--model", alphabet_model, "--cache-dir", cache_dir), ClusterKey.read(key_file)
    with Process(*common, "--listen", "127.0.0.1:0", "--cluster-key", key_file) as worker:
        address = worker.says(r"listening on (\S+),")[1]
        strangers()
        with Engine(alphabet_model, cache_dir=cache_dir, peers=[address], cluster_key=key_file) as llm:
            first = next(pieces := llm.complete(":", GREEDY))
            strangers()
            assert bytes([*first.token_ids, *finish(pieces)[0]]) == b"abcdefghijklmnopqrstuvwxyz"
        assert "Traceback" not in "".join(worker.log)


@pytest.fixture(scope="module")
def worker(checkpoint, cache_dir):
    host = Host(HostSettings(model=checkpoint("glm")[1], cache_dir=cache_dir), None)
    with contextlib.closing(Worker(host, "127.0.0.1:0")) as worker:
        yield worker, host.checkpoint.fingerprint


def spoil(work, choose):
    """Changes one word of the window, or one of the other fields."""
    if choose.random() < 0.9:
        numbers = [0, 1, 2, 15, 16, 63, 64, 65, 255, 299, 300, 1 << 20, 2**31 - 1, -1, -2, -(2**31)]
        reals = np.array([np.nan, np.inf, -1, 1e-44, 1e38], np.float32).view(np.int32).tolist()
        words = np.frombuffer(work.window, np.int32, len(work.window) // 4).copy()
        words[choose.randrange(len(words))] = choose.choice(numbers + reals)
        work.window = words.tobytes()
        return
    changes = [
        {"window": work.window[: -choose.randint(1, 60)]},
        {"activations": b"x" * 40},
        {"dtype": choose.choice(["int8", "x"])},
        {"masks": [b"x" * 40]},
    ]
    work.MergeFrom(pb.Work(**choose.choice(changes)))


def test_no_malformed_frame_harms_a_worker(worker, caplog, monkeypatch):
    def join(epoch, spoiled=False):
        opening = pb.Open(protocol=PROTOCOL, fingerprint=fingerprint, purpose=pb.Open.CONTROL, epoch=epoch)
        control, frame = dial(serving.address, opening, None)[0], codec.assign_frame(assignment, "", 10)
        if spoiled:
            setattr(
                frame.assign,
                choose.choice(["pages", "lanes", "end_layer", "devices", "rows", "decode_rows"]),
                2**32 - 1,
            )
        control.send(frame)
        while not control.receive(PATIENCE).HasField("loaded"):
            pass
        return control, dial(serving.address, codec.with_purpose(opening, pb.Open.ACTIVATIONS), None)[0]

    def sound(number=1):
        settings = LaneSettings(temperature=1, top_p=0.9, presence_penalty=1, bias_tokens=[3], bias_values=[1])
        rows = {"tokens": [1, 2, 3, 4], "positions": [0, 1, 2, 2], "parents": [-1, 0, 1, 1], "slots": [0, 1, 2, 40]}
        segment = Segment(0, **rows, sampled=3, pages=[0, 1], settings=settings, draft_depth=2, masks=[0, 0, 0])
        packed = Packer(assignment, tiny.VOCAB).pack(Window(number, [segment], [40], [41])).packed
        return WorkCoder(RowFormat(54)).write(packed, np.ones((4, 54), np.float32), [0.0])

    def tokens_of(frame):
        """For a window whose count of top logprobs may have been spoiled."""
        message = control.receive(PATIENCE).output
        return codec.read_output(message, PackedWindow(frame.work.window)).rows[:, outputs.TOKEN].tolist()

    (serving, fingerprint), choose = worker, random.Random(0)
    assignment, epochs = Assignment(range(3, 4), "float32", 8, 2, 100, "native"), iter(range(1, 9999))
    monkeypatch.setattr("engine.cluster.worker.GRACE_SECONDS", 0)
    for _ in range(6):
        with pytest.raises(LinkError, match="no valid assignment"):
            join(next(epochs), spoiled=True)
    (control, work), refused = join(next(epochs)), 0
    work.send(sound())
    expected = tokens_of(sound())
    for number in range(2, 260):
        frame = sound(number)
        for _ in range(choose.randint(1, 2)):
            spoil(frame.work, choose)
        control.send(pb.Frame(cancelled=pb.CancelledRows(windows=[number], slots=[choose.choice([1, 2, 40, 99])])))
        work.send(frame if number % 50 else pb.Frame(members=pb.Members()))
        try:
            assert all(0 <= token < tiny.VOCAB for token in tokens_of(frame))
        except LinkError as error:
            assert "malformed" in str(error)
            control.close()
            work.close()
            (control, work), refused = join(next(epochs)), refused + 1
    work.send(sound())
    assert (tokens_of(sound()), 50 < refused < 240) == (expected, True)
    assert not any(record.exc_info for record in caplog.records)
    control.close()


def test_faults_of_the_device_are_errors_and_service_resumes(tmp_path, cache_dir, monkeypatch):
    def out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")

    model = tiny.oracle("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[ord("!")] = float("inf")
    sampling = GREEDY.model_copy(update={"logit_bias": {ord("!"): -100}})
    with Engine(tiny.save(model, tmp_path), cache_dir=cache_dir, local_stages=2, wire_dtype="int8") as llm:
        expected = finish(llm.complete("Hello", sampling))[0]
        with pytest.raises(StageError, match="non-finite"):
            list(llm.complete("Hello" + "!" * 99, sampling))
        assert finish(llm.complete("Hello", sampling))[0] == expected
        with monkeypatch.context() as patch, pytest.raises(StageError, match="stage 0: its device ran out of memory"):
            patch.setattr(ModelRunner, "_dispatch", out_of_memory)
            list(llm.complete("Hello", sampling))
        wait_for(lambda: not llm._service.trouble)
        llm._service.local.processes[0].kill()  # A local stage is started again.
        assert finish(llm.complete("Hello", sampling))[0] == expected
