"""A wait for the other side ends with its true cause, and as soon as that is known."""

import contextlib
import threading
import time

import pytest

from tests.helpers import PATIENCE, wait_for
from transport.joining import JoinServer
from transport.stage_pb2 import Open
from transport.stream import LinkError, Stream
from transport.streams import PROTOCOL, dial


def test_a_timeout_is_no_answer_however_slow_the_hanging_up():
    stream = Stream()
    ended = threading.Event()
    stream.incoming = iter(ended.wait, True)
    stream.hang_up = lambda: (ended.set(), time.sleep(0.2))
    with pytest.raises(LinkError, match="no answer"):
        stream.receive(0.01)


def test_a_call_to_a_worker_ends_when_it_leaves():
    opening = Open(protocol=PROTOCOL, fingerprint="model", purpose=Open.JOIN, worker="a")
    with contextlib.closing(JoinServer("127.0.0.1:0", "model", None)) as join_server:
        stream, _ = dial(join_server.address, opening, None)
        wait_for(join_server.workers)
        threading.Thread(target=lambda: (stream.receive(), stream.close())).start()
        with pytest.raises(LinkError, match="it is not connected"):
            join_server.dial("a", opening, PATIENCE)
