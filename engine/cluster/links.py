"""Stage 0's streams for one epoch. A thread listens to each, and all the stages' news meets in one queue."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.cluster.remote import Remote
from engine.errors import DeviceError, StageError
from engine.progress import Bars
from engine.stage.outputs import PackedOutput
from engine.window import PageTransfer
from transport import stage_pb2 as pb
from transport.stream import LinkError, Stream

# A frame from a worker, the end of its link, or what stage 0's own device has done.
News = pb.Output | pb.Pages | pb.Loaded | pb.Sampled | LinkError | PackedOutput | PageTransfer | Exception


class Arrival(NamedTuple):
    stage: int
    news: News
    time: float


class StageLinks:
    """Any thread may announce or close, and one takes. `wake` is called after each announcement."""

    def __init__(self, remotes: Sequence[Remote], bars: Bars, wake: Callable[[], None]) -> None:
        self.remotes = remotes
        self.streams: list[Stream] = []  # That carry activations: to stage 1, and both legs of each relay.
        self.progressed = 0.0  # When a worker last reported that its loading had advanced.
        self.blamed = ""  # The worker that the last error named.
        self._bars = bars
        self._wake = wake
        self._queue: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._first_loss: tuple[int, LinkError] | None = None

    def close(self) -> None:
        """A wait for news then ends in an error."""
        for stream in [remote.control for remote in self.remotes] + self.streams:
            stream.close()

    def is_quiet(self) -> bool:
        return self._queue.empty()

    def announce(self, stage: int, news: News) -> None:
        self._queue.put(Arrival(stage, news, time.monotonic()))
        self._wake()

    def take(self, timeout: float | None) -> Arrival:
        """Raises `queue.Empty` if no news comes in time, and raises news that is an error."""
        arrival = self._queue.get(timeout=timeout)
        if isinstance(arrival.news, LinkError):
            raise self.error(arrival.stage, arrival.news)
        if isinstance(arrival.news, DeviceError):
            raise StageError(f"stage 0: {arrival.news}", permanent=True)
        if isinstance(arrival.news, Exception):
            raise arrival.news
        return arrival

    def check_for_loss(self) -> None:
        """For a taker who is too busy to take: raises the first end of a stream."""
        if self._first_loss:
            raise self.error(*self._first_loss)

    def error(self, stage: int, error: LinkError) -> StageError:
        self.blamed = self.remotes[stage - 1].address
        return StageError(f"stage {stage} ({self.blamed}): {error}", error.permanent, error.silent)

    def listen(self, stage: int, stream: Stream, grace: float = 0.0, relay_to: Stream | None = None) -> None:
        """With `grace`, the stream's end is told late, so that a worker's own account of it comes first."""

        def listen() -> None:
            try:
                while True:
                    if relay_to:
                        relay_to.send(stream.receive())  # The next stage checks it.
                    else:
                        self._on_frame(stage, stream.receive())
            except LinkError as error:
                time.sleep(grace)
                self._first_loss = self._first_loss or (stage, error)
                self.announce(stage, error)

        threading.Thread(target=listen, name=f"stage {stage}", daemon=True).start()

    def _on_frame(self, stage: int, frame: pb.Frame) -> None:
        kind = frame.WhichOneof("kind")
        if kind == "progress":
            self.progressed = time.monotonic()
            self._bars.of(f"stage {stage}")(frame.progress.activity, frame.progress.done, frame.progress.total)
        elif kind in ("output", "pages", "loaded", "sampled"):
            self.announce(stage, getattr(frame, kind))
        else:
            raise LinkError("it sent an unexpected frame")
