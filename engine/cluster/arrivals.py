"""What the stages tell stage 0. A thread listens to each stream, and all their news meets in one queue."""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from engine.cli.progress import Bars
from engine.stage.replies import PackedReply
from transport import stage_pb2 as pb
from transport.stream import LinkError, Stream

# A frame from a worker, the end of its link, or what stage 0's own device has done.
News = pb.Reply | pb.Loaded | pb.Sampled | LinkError | PackedReply | Exception


class Arrival(NamedTuple):
    """News from a stage."""

    epoch: int
    stage: int
    news: News
    time: float


class Arrivals:
    """Any thread may announce, and one takes. `wake` is called after each announcement."""

    def __init__(self, bars: Bars, wake: Callable[[], None]) -> None:
        self._bars = bars
        self._wake = wake
        self._queue: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self.progressed = 0.0  # When a worker last reported that its loading had advanced.
        self._first_loss: Arrival | None = None  # Of the latest epoch in which a stream has ended.

    def is_empty(self) -> bool:
        return self._queue.empty()

    def announce(self, epoch: int, stage: int, news: News) -> None:
        self._queue.put(Arrival(epoch, stage, news, time.monotonic()))
        self._wake()

    def take(self, epoch: int, timeout: float | None) -> Arrival:
        """Skips the news of other epochs. Raises `queue.Empty` if none comes in time."""
        arrival = self._queue.get(timeout=timeout)
        while arrival.epoch != epoch:
            arrival = self._queue.get(timeout=timeout)
        return arrival

    def loss_in(self, epoch: int) -> Arrival | None:
        """The first end of a stream, for a taker who is too busy to take. It stays in the queue."""
        loss = self._first_loss
        return loss if loss and loss.epoch == epoch else None

    def listen(
        self, epoch: int, stage: int, stream: Stream, grace: float = 0.0, relay_to: Stream | None = None
    ) -> None:
        """With `grace`, the stream's end is told late, so that a worker's own account of it comes first."""

        def listen() -> None:
            try:
                while True:
                    if relay_to:
                        relay_to.send(stream.receive())  # The next stage checks it.
                    else:
                        self._hear(epoch, stage, stream.receive())
            except LinkError as error:
                time.sleep(grace)
                if not self._first_loss or epoch > self._first_loss.epoch:
                    self._first_loss = Arrival(epoch, stage, error, time.monotonic())
                self.announce(epoch, stage, error)

        threading.Thread(target=listen, name=f"stage {stage}", daemon=True).start()

    def _hear(self, epoch: int, stage: int, frame: pb.Frame) -> None:
        if frame.HasField("reply"):
            self.announce(epoch, stage, frame.reply)
        elif frame.HasField("progress"):
            self.progressed = time.monotonic()
            self._bars.of(f"stage {stage}")(frame.progress.activity, frame.progress.done, frame.progress.total)
        elif frame.HasField("sampled"):
            self.announce(epoch, stage, frame.sampled)
        else:
            self.announce(epoch, stage, frame.loaded)
