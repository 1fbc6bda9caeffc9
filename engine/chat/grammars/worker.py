"""The processes in which llguidance runs. A grammar can crash it or keep it busy for minutes, so each has its own.

The first process, `python -m engine.chat.grammars.worker`, builds the vocabulary once and then only forks and kills.
Each child compiles one grammar, and answers questions about it until it is killed.
"""

import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import llguidance
import psutil

import engine.chat.grammars.reply_grammar  # noqa: F401  Every child needs it, to write its grammar.
from engine import heap
from engine.chat.grammars.schemas import SchemaError, explain
from engine.errors import RequestError
from engine.tokenizer import Tokenizer
from models.limits import mask_words

# Sets of tokens that a mask can take whole. The last is for bare string arguments, which only a tag can end.
SLICES = [r'[^<"\\\x00-\x1F\x7F]{1,10}', r'[^<"\\\x00-\x1F\x7F]+', "[^<]+"]
# Room for an object with as many optional properties as are allowed. A verbose error would quote the reply.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
MAX_SECONDS = 5.0  # Of processor time, for compiling and for each mask.
MAX_MEMORY = 128 << 20  # Bytes, beyond what the vocabulary takes.
SLOW_SECONDS = 0.05  # A child that takes longer over anything gives way to the model from then on.
REAPING_SECONDS = 0.02  # Between looks at whether the children that were killed have ended.
LONGEST_RUN = 256  # Forced tokens in one answer.
COMMAND = struct.Struct("q")  # A child's number. With a socket it means "start", and without one "kill".


class Spelling(NamedTuple):
    """What the first process reads from its standard input."""

    tokenizer: str  # The text of tokenizer.json.
    size: int
    stops: Collection[int]
    hidden: Collection[int]  # Control tokens, which add no text to a reply.


class GrammarJob(NamedTuple):
    """A child's first message. It answers with the bytes that its grammar takes, or a `GrammarRefusal`."""

    write: bytes  # A pickled function, which gives the grammar in llguidance's Lark.
    gives_way: bool  # To the model: it is large, or its request could not start yet anyway.


class GrammarRefusal(NamedTuple):
    field: str | None  # If it is known better here than where the job came from.
    reason: str


class MaskQuestion(NamedTuple):
    """What may follow a text, which is given by how it differs from that of the same choice's last question."""

    choice: int
    opening: bytes  # What the grammar had read before the first token.
    keep: int  # So many of the last question's tokens come first.
    tokens: Sequence[int]


class MaskAnswer(NamedTuple):
    mask: bytes = b""
    forced: Sequence[int] = ()  # If there are several, each is the only token that may follow the one before.
    fault: str = ""


class GrammarVocabulary:
    """A tokenizer as llguidance wants it."""

    def __init__(self, spelling: Spelling) -> None:
        self._tokenizer = Tokenizer.from_text(spelling.tokenizer)
        self._texts = [
            b"" if token in spelling.hidden else self._tokenizer.token_bytes(token) for token in range(spelling.size)
        ]
        self.mask_bytes = 4 * mask_words(spelling.size)
        self.eos_token_id = min(spelling.stops)
        self.bos_token_id = None
        self.tokens = [text or b"<%d>" % token for token, text in enumerate(self._texts)]
        self.special_token_ids = [token for token, text in enumerate(self._texts) if not text]
        self._by_byte = {text[0]: token for token, text in enumerate(self._texts) if len(text) == 1}
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), None, sorted(spelling.stops), SLICES)

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for text that a grammar forces: the tokenizer's own, unless it adds to it or sees markup in it."""
        tokens = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        if b"".join(self._texts[token] for token in tokens if token < len(self._texts)) == data:
            return tokens
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]


class Matchers:
    """Gives matchers at the start of one grammar. Most replies need only one, and then no spare is kept."""

    def __init__(self, vocabulary: GrammarVocabulary, grammar: str) -> None:
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._spare: llguidance.LLMatcher | None = self._compile()
        self._is_first = True
        if self._spare.is_error():
            raise SchemaError(explain(self._spare.get_error()))

    def take(self) -> llguidance.LLMatcher:
        matcher = self._spare or self._compile()
        self._spare = None if self._is_first else matcher.deep_copy()
        self._is_first = False
        return matcher

    def _compile(self) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._vocabulary.compiled, self._grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        return matcher


class Walker:
    """One matcher serves a whole tree: it is rolled back to where two paths part. A copy would cost far more."""

    def __init__(self, vocabulary: GrammarVocabulary, matchers: Matchers, opening: bytes) -> None:
        self._vocabulary = vocabulary
        self._matchers = matchers
        self._matcher = matchers.take()
        self._tokens = vocabulary(opening)
        self._opening_length = len(self._tokens)
        self._read = 0  # How many of the tokens the matcher has.

    def answer(self, question: MaskQuestion) -> MaskAnswer:
        matcher = self._matcher
        keep = self._opening_length + question.keep
        self._tokens[keep:] = question.tokens
        if self._read > keep:
            matcher.rollback(self._read - keep)
            self._read = keep
        matcher.consume_tokens(self._tokens[self._read :])
        self._read = len(self._tokens)
        mask = matcher.compute_bitmask()[: self._vocabulary.mask_bytes]
        forced = matcher.compute_ff_tokens()
        if matcher.is_error():  # It is one for good, and the fault may lie only on a wrong guess's path.
            self._matcher = self._matchers.take()
            self._read = 0
            return MaskAnswer(fault=explain(matcher.get_error()))
        is_only_way = len(forced) > 1 and int.from_bytes(mask, "little") == 1 << forced[0]
        return MaskAnswer(mask, forced[: LONGEST_RUN if is_only_way else 1])


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    vocabulary = GrammarVocabulary(pickle.load(sys.stdin.buffer))
    heap.trim()  # A child would otherwise write to the free pages that it shares, and copy each.
    gc.freeze()  # A child's collector would otherwise copy every page that it shares.
    commands = select.poll()
    commands.register(control, select.POLLIN)
    children: dict[int, int] = {}  # No pid is reused before it is waited for, so a kill cannot stray.
    dying: list[int] = []  # One of low priority may take long to end, and the next fork must not wait for that.
    while True:
        dying = [pid for pid in dying if not os.waitpid(pid, os.WNOHANG)[0]]
        if dying and not commands.poll(1000 * REAPING_SECONDS):
            continue
        command, descriptors, _, _ = socket.recv_fds(control, COMMAND.size, 1)
        if not command:  # The server has gone.
            break
        (number,) = COMMAND.unpack(command)
        if descriptors:
            with socket.socket(fileno=descriptors[0]) as link, contextlib.suppress(OSError):
                children[number] = _fork(vocabulary, control, link)
        elif number in children:
            dying.append(children.pop(number))
            os.kill(dying[-1], signal.SIGKILL)
    for pid in *children.values(), *dying:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _fork(vocabulary: GrammarVocabulary, control: socket.socket, link: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        control.close()
        _confine()
        _serve(vocabulary, link)
    finally:
        os._exit(0)


def _confine() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # A panic's message may quote the request.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + MAX_MEMORY
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _serve(vocabulary: GrammarVocabulary, link: socket.socket) -> None:
    incoming = link.makefile("rb")
    job: GrammarJob = pickle.load(incoming)
    if job.gives_way:
        _give_way()
    memory_before = psutil.Process().memory_info().rss
    with _time_limit():
        compiled = _compile(vocabulary, job)
    if isinstance(compiled, GrammarRefusal):
        link.sendall(pickle.dumps(compiled))
        return
    if job.gives_way:
        heap.trim()
    link.sendall(pickle.dumps(psutil.Process().memory_info().rss - memory_before))
    walkers: dict[tuple[int, bytes], Walker] = {}
    while True:
        question: MaskQuestion = pickle.load(incoming)
        with _time_limit():
            key = question.choice, question.opening
            if key not in walkers:
                walkers[key] = Walker(vocabulary, compiled, question.opening)
            answer = walkers[key].answer(question)
        link.sendall(pickle.dumps(answer))


def _compile(vocabulary: GrammarVocabulary, job: GrammarJob) -> Matchers | GrammarRefusal:
    try:
        return Matchers(vocabulary, pickle.loads(job.write)())
    except RequestError as error:
        return GrammarRefusal(error.field, str(error).removeprefix(f"{error.field}: "))
    except (SchemaError, RecursionError) as error:
        return GrammarRefusal(None, str(error))


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """The timer's signal has no handler, so it ends the process even in the midst of llguidance."""
    began = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    if time.process_time() - began > SLOW_SECONDS:
        _give_way()


def _give_way() -> None:
    with contextlib.suppress(OSError):  # Its priority may be lower already.
        os.setpriority(os.PRIO_PROCESS, 0, 10)


if __name__ == "__main__":
    from engine.chat.grammars import worker  # Pickled answers must name this module, and not `__main__`.

    worker.main()
