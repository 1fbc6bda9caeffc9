"""The reader's end of some requests: turns the engine's updates into pieces of text, on the reader's own thread.

The engine's thread only posts each update. So detokenising, stop strings and parsers delay no other request, and an
exception in one of them can end no other.
"""

from collections.abc import Sequence

from engine.core.request_queue import Delivery, Post, RequestQueue
from engine.errors import ReplyError, RequestError, StageError, log_fault
from engine.text.generation import Generation, Piece


class Replies:
    """The choices of one call, numbered in order. One thread at a time may use it."""

    def __init__(self, queue: RequestQueue, generations: Sequence[Generation], post: Post) -> None:
        """Submits them once any grammar is checked. The reader gives `read` all that arrives at `post`, in order."""
        self._queue = queue
        self._unfinished = {generation.request: (index, generation) for index, generation in enumerate(generations)}
        try:
            for request in self._unfinished:
                if request.lease:
                    request.lease.checked.result()
            queue.submit(list(self._unfinished), post)
        except BaseException:
            self.cancel()
            raise

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def read(self, delivery: Delivery) -> tuple[int, Piece] | None:
        """The choice that it adds to and what it adds, if anything. An error ends every choice, and is raised."""
        request, news, arrived = delivery
        if request not in self._unfinished:
            return None  # The engine had run past a stop string, and neither those tokens nor their fate matter.
        index, generation = self._unfinished[request]
        if isinstance(news, Exception):
            self.cancel()
            raise news
        try:
            piece = generation.advance(news, arrived)
        except (RequestError, StageError):
            self.cancel()
            raise
        except Exception as error:
            self.cancel()
            log_fault("a reply could not be turned into text", error)
            raise ReplyError(f"the reply could not be turned into text ({type(error).__name__})") from error
        if piece is None:
            return None
        if piece.finish_reason:
            del self._unfinished[request]
            self._end(generation)  # The engine does not know of a stop string, or of a parser that has enough.
        return index, piece

    def pause(self) -> None:
        """The client is not reading. The requests give up their lanes, and wait with their tokens until `resume`."""
        self._queue.pause(self._unfinished)

    def resume(self) -> None:
        self._queue.resume(self._unfinished)

    def cancel(self) -> None:
        for _, generation in self._unfinished.values():
            self._end(generation)
        self._unfinished.clear()

    def _end(self, generation: Generation) -> None:
        request = generation.request
        self._queue.cancel(request)
        if generation.token_count:
            self._queue.note_read(request, generation.token_count)
        if request.lease:
            request.lease.close()
