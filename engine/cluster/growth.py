"""Looks for a better pipeline while the present one serves, and gets every host ready for it."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from engine.cluster import codec
from engine.cluster.membership import Membership, Proposal
from engine.cluster.peers import Peers
from engine.cluster.remote import Remote, connect
from engine.cluster.stage_loader import StageLoader
from engine.cluster.weight_check import check_report
from engine.errors import SettingsError, StageError, log_fault
from engine.planner.load import RAM_RESERVE
from engine.planner.partition import Plan
from engine.planner.pool import USEFUL_CONTEXT
from engine.stage.host import Host
from models.errors import ModelError
from models.limits import PAGE_SIZE
from transport import stage_pb2 as pb
from transport.joining import GONE_SECONDS
from transport.stream import LEAST_SILENCE_SECONDS, LinkError
from transport.streams import OPEN_SECONDS

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
# The least for which a loading worker may show no progress: one step can take minutes to compile.
STUCK_SECONDS = 300.0
LEAST_GAIN = 0.1  # Of a request's time. A switch empties the prefix cache, and the estimate is rough.
# A switch waits for a moment when no reply is running. If none comes in this time, new requests are held back for as
# long again at most, and so on in turns.
HOLD_SECONDS = 20.0


class Growth:
    """Lasts for one epoch, on a thread of its own. It calls `wake` once every host is ready for its `proposal`."""

    def __init__(
        self,
        host: Host,
        loader: StageLoader,
        membership: Membership,
        peers: Peers,
        opening: pb.Open,
        wake: Callable[[], None],
    ) -> None:
        self._host = host
        self._loader = loader
        self._membership = membership
        self._peers = peers
        self._opening = codec.with_purpose(opening, pb.Open.STANDBY)
        self._wake = wake
        self._remotes: dict[str, Remote] = {}  # A worker keeps what it has prepared while its stream is open.
        self._said: set[str] = set()
        self._closed = threading.Event()
        self._abandoned = threading.Event()  # The present attempt.
        self._ready_at = 0.0
        self.proposal: Proposal | None = None
        threading.Thread(target=self._run, name="growth", daemon=True).start()

    def holds_requests(self) -> bool:
        """Whether new requests should now wait, so that the running ones end and the switch can be made."""
        return self.proposal is not None and (time.monotonic() - self._ready_at) // HOLD_SECONDS % 2 == 1

    def close(self) -> None:
        self._closed.set()
        self._abandon()

    def _run(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            try:
                self._look()
            except Exception as error:
                if not self._closed.is_set():
                    log_fault("the pipeline could not grow", error)
                return
            finally:
                self._abandon()
                self._loader.drop_prepared()

    def _abandon(self) -> None:
        self.proposal = None
        self._abandoned.set()
        for remote in list(self._remotes.values()):
            remote.control.close()

    def _look(self) -> None:
        self._abandoned.clear()
        dialer = self._membership.dialer
        self._remotes, absent = connect(self._peers.outsiders(), self._opening, OPEN_SECONDS, dialer)
        for address, error in absent.items():
            self._say(f"cannot take {address} into the pipeline yet: {error}")
        outsiders = list(self._remotes)
        if not outsiders or self._closed.is_set():
            return
        members, absent = connect(self._peers.addresses, self._opening, OPEN_SECONDS, dialer)
        self._remotes |= members
        if absent:
            return  # The pipeline is about to notice that too.
        for newcomers in self._peers.additions(outsiders):
            self._peers.put_off(newcomers)
            try:
                proposal = self._get_ready(newcomers)
            except (StageError, SettingsError, ModelError) as error:
                self._say(f"not taking {', '.join(newcomers)} into the pipeline: {error}")
                if self._abandoned.is_set():
                    return
            else:
                return self._offer(proposal)

    def _get_ready(self, newcomers: Sequence[str]) -> Proposal:
        """Raises an error that says why not."""
        remotes = [self._remotes[address] for address in self._peers.with_added(newcomers)]
        proposal = self._membership.propose(remotes)
        benefit = self._benefit(proposal)
        log.info("preparing to take in %s, %s; the pipeline serves meanwhile", ", ".join(newcomers), benefit)
        with ThreadPoolExecutor(1 + len(remotes)) as threads:
            tasks = [threads.submit(self._prepare_own, proposal.plan)]
            for stage, remote in enumerate(remotes, 1):
                tasks.append(threads.submit(self._prepare_worker, proposal.plan, stage, remote))
            try:
                for task in as_completed(tasks):
                    task.result()
            except BaseException:
                self._abandon()
                raise
        return proposal

    def _benefit(self, proposal: Proposal) -> str:
        current = self._membership.current
        assert current
        context = current.plan.assignments[0].max_context
        new_context = proposal.plan.assignments[0].max_context
        if new_context < context:
            raise StageError(f"the context would shrink from {context:,} to {new_context:,} tokens")
        if self._peers.vacancies:
            return "since the pipeline is short of the workers that it started with"
        if context < min(new_context, USEFUL_CONTEXT):
            return f"for a context of {new_context:,} tokens in place of {context:,}"
        gain = 1 - proposal.request_seconds / current.request_seconds
        if gain < LEAST_GAIN:
            raise StageError(f"requests would take {1 - gain:.0%} of their present time; it stands by as a spare")
        return f"since requests should take {gain:.0%} less time"

    def _prepare_own(self, plan: Plan) -> None:
        def progress(activity: str, done: int, total: int) -> None:
            if self._closed.is_set() or self._abandoned.is_set():
                raise StageError("the attempt was given up")

        if not self._host.followers:  # They can do nothing else while they serve.
            self._loader.prepare(plan.assignments[0], progress, download_only=not self._holds_both(plan, 0, 0))

    def _prepare_worker(self, plan: Plan, stage: int, remote: Remote) -> None:
        assignment = plan.assignments[stage]
        download_only = False
        if remote.address in self._peers.addresses:
            download_only = not self._holds_both(plan, stage, 1 + self._peers.addresses.index(remote.address))
        frame = codec.assign_frame(assignment, next_address="", timeout=STUCK_SECONDS, download_only=download_only)
        frame.assign.relayed = stage < len(plan.assignments) - 1  # Its real route comes with the switch.
        try:
            remote.control.send(frame)
            remote.control.beat(GONE_SECONDS)
            answer = remote.control.receive(STUCK_SECONDS)
            while answer.HasField("progress"):
                answer = remote.control.receive(STUCK_SECONDS)
            check_report(self._host.checkpoint, answer.loaded.samples)
        except LinkError as error:
            raise StageError(f"{remote.address}: {error}") from None
        threading.Thread(target=self._watch, args=(remote,), daemon=True).start()

    def _watch(self, remote: Remote) -> None:
        """Answers its heartbeats until the stream ends."""
        try:
            remote.control.receive()
        except LinkError:
            remote.control.close()

    def _holds_both(self, plan: Plan, stage: int, present_stage: int) -> bool:
        """Whether a host has the memory to load its new stage beside the one that it is running."""
        assert self._membership.current
        present = self._membership.current.plan
        old = present.loads[present_stage]
        new = plan.loads[stage]
        pools = PAGE_SIZE * (present.assignments[0].pages * old.slot + plan.assignments[0].pages * new.slot)
        in_ram = old.in_ram + new.in_ram
        fits_in_ram = not in_ram or in_ram + RAM_RESERVE <= new.capabilities.ram
        return fits_in_ram and old.weights + old.scratch + old.fetched + pools <= new.spare

    def _offer(self, proposal: Proposal) -> None:
        """Until the switch has been made, or a worker has gone."""
        log.info("every host is ready; the pipeline grows when no reply is running")
        self._ready_at = time.monotonic()
        streams = [self._remotes[address].control for address in proposal.addresses]
        while not any(stream.closed for stream in streams):
            # A switch to a worker that has gone quiet would stop the pipeline until its dial had timed out.
            heard = all(stream.silent < LEAST_SILENCE_SECONDS for stream in streams)
            self.proposal = proposal if heard else None
            self._wake()  # Also for the turns of `holds_requests`.
            if self._closed.wait(LOOK_SECONDS):
                return
        self.proposal = None
        self._wake()
        self._say("a worker left before the pipeline could grow")

    def _say(self, message: str) -> None:
        if message not in self._said and not self._closed.is_set():
            self._said.add(message)
            log.info("%s", message)
