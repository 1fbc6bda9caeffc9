"""The engine's thread: joins the stages, steps the engine core while they serve, and outlasts a lost stage.

    STARTING ──▶ SERVING ──▶ DRAINING
       │          ▲   │         │
       │          │   ▼         │
       │        RECOVERING ◀────┘
       ▼
    DOWNLOADED, FAILED            and from any state, CLOSED

Every change of membership takes one path: requests go back to the scheduler's queue with their tokens, and the stages
are joined again. A lost stage takes it at once. A change that can wait passes through DRAINING first.
A pipeline grows only when no reply is running, since other hosts' arithmetic could change its text.
"""

import contextlib
import enum
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from engine.cluster.cluster import Cluster
from engine.cluster.growth import Growth
from engine.cluster.local import LocalStages
from engine.cluster.membership import Proposal
from engine.cluster.peers import Peers
from engine.cluster.pipeline import Pipeline
from engine.config.settings import Settings
from engine.core.draft_model import DraftModel
from engine.core.engine_core import EngineCore
from engine.core.request_queue import RequestQueue
from engine.core.snapshot import Snapshot, snapshot_scheduler, snapshot_stages
from engine.errors import ReplyError, SettingsError, StageError, log_fault
from engine.planner.attention import selectivity_of
from engine.planner.partition import Planner
from engine.progress import Bars
from engine.scheduler.drafting import Drafting
from engine.scheduler.kv.allocation import StateSizes
from engine.scheduler.request import Update
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.stats import Stats
from engine.speculation.build import speculation_library
from engine.speculation.cost_model import CostModel
from engine.speculation.memory import Memories
from engine.speculation.probes import measure
from engine.stage.host import Host
from models.checkpoint.files import Progress
from models.errors import ModelError
from transport.joining import JoinServer

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
LAST_SAVES_SECONDS = 2.0  # For which closing waits, so that the stages hear of the last reply's state.
MOST_FRUITLESS = 5  # Losses with no token between them. Past these, it may be the requests that kill the stage.
CLOSED = "the engine is closed"
EXPLAINED_ERRORS = (StageError, ModelError, SettingsError)  # Their messages name the cause, and need no traceback.


class SupervisorState(enum.Enum):
    STARTING = enum.auto()  # The stages have never all joined. Requests are refused.
    SERVING = enum.auto()
    DRAINING = enum.auto()  # The membership is about to change. Running requests finish, and the others wait.
    RECOVERING = enum.auto()  # The stages are being joined again. Requests wait, for up to `--stage-timeout`.
    DOWNLOADED = enum.auto()  # With `--download-only`, every stage has its files.
    FAILED = enum.auto()  # The stages can never join. `fatal` says why.
    CLOSED = enum.auto()


JOINING_STATES = (SupervisorState.STARTING, SupervisorState.RECOVERING)
SERVING_STATES = (SupervisorState.SERVING, SupervisorState.DRAINING)
FINAL_STATES = (SupervisorState.DOWNLOADED, SupervisorState.FAILED, SupervisorState.CLOSED)


class Supervisor:
    """Any thread may use its public members. The private methods run on the engine's thread."""

    def __init__(
        self,
        host: Host,
        settings: Settings,
        local: LocalStages,
        join_server: JoinServer | None,
        planner: Planner,
        draft_model: DraftModel | None,
    ) -> None:
        self._host = host
        self._settings = settings
        self._local = local
        self._join_server = join_server
        self._draft_model = draft_model
        self._bars = Bars()
        self._stats = Stats()
        self._indexer = ThreadPoolExecutor(1, thread_name_prefix="indexer")
        self._woken = threading.Event()  # Set whenever an output, a request or a heartbeat needs the engine's thread.
        self._state_changed = threading.Condition()
        self._saves_heard: threading.Event | None = None  # Made by `close`.

        self.cluster = Cluster(host, settings, planner, self._bars, self._woken.set, join_server)
        self.requests = RequestQueue(settings.max_batch, self._woken.set)
        self.scheduler: Scheduler | None = None  # Made when the stages first join.
        self.state = SupervisorState.STARTING
        self.trouble: str | None = "the model is loading"  # Why no token can cross the stages.
        self.fatal: Exception | None = None

        self._unreachable_since: float | None = None
        self._outage: Exception | None = None  # The last cause that was logged, until the stages serve again.
        self._fruitless_losses = 0
        self._caches_kept = False  # Whether every KV cache is as the scheduler left it.
        self._measured_on: object = None  # The workers, assignments and relays on which the costs were measured.
        self._pipeline: Pipeline | None = None  # Set while the state is one of `SERVING_STATES`.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        scheduler = self.scheduler
        if self.state in SERVING_STATES and scheduler and scheduler.kv.states and scheduler.kv.disk:
            self._saves_heard = threading.Event()
            self._woken.set()
            self._saves_heard.wait(LAST_SAVES_SECONDS)
        self._stop(SupervisorState.CLOSED, CLOSED)
        self.cluster.leave()
        self._woken.set()
        self._local.close()
        if self._join_server:
            self._join_server.close()
        self._thread.join(timeout=30)

    def wait_until_ready(self, timeout: float, interrupted: threading.Event | None) -> None:
        """Gives up once a stage has been out of reach for `timeout` seconds. Loading may take any time."""
        with self._state_changed:
            while self.state not in (*SERVING_STATES, SupervisorState.DOWNLOADED):
                if self.fatal:
                    raise self.fatal
                if interrupted and interrupted.is_set():
                    raise KeyboardInterrupt
                since = self._unreachable_since
                timed_out = since is not None and time.monotonic() - since > timeout
                if timed_out or self.state is SupervisorState.CLOSED:
                    raise StageError(self.trouble or CLOSED)
                self._state_changed.wait(0.5)

    def snapshot(self) -> Snapshot:
        scheduler = self.scheduler
        return Snapshot(
            trouble=self.trouble,
            progress=self._bars.unfinished(),
            open_requests=len(self.requests),
            stats=self._stats,
            stages=snapshot_stages(self.cluster, self._host.machine.platform),
            hops=self.cluster.hops(),
            scheduler=snapshot_scheduler(scheduler) if scheduler else None,
            draft_costs=self._draft_model.costs if self._draft_model else None,
        )

    # The states.

    def _run(self) -> None:
        try:
            peers = Peers(self._settings.peers or self._local.addresses(), self._settings, self._join_server)
            while self.state not in FINAL_STATES:
                if self.state in JOINING_STATES:
                    self._try_to_join(peers)
                else:
                    with contextlib.closing(self.cluster.growth(peers)) as growth:
                        if proposal := self._serve_until_change(growth):
                            self._grow(peers, proposal)
        except Exception as error:
            if self.state is not SupervisorState.CLOSED:
                if not isinstance(error, EXPLAINED_ERRORS):
                    log.exception("the engine failed")
                self.fatal = error
                self._stop(SupervisorState.FAILED, str(error))
        finally:
            self._bars.close()
            self.cluster.leave()
            self._pipeline = None
            self.cluster.unload()
            if self._draft_model:
                self._draft_model.unload()
            self._indexer.shutdown(wait=False, cancel_futures=True)

    def _enter(self, state: SupervisorState, trouble: str | None = None) -> None:
        with self._state_changed:
            if self.state in FINAL_STATES:  # `close` may have come from another thread at any moment.
                return
            self.trouble = trouble
            self.state = state
            self._state_changed.notify_all()

    def _stop(self, state: SupervisorState, reason: str) -> None:
        self.requests.refuse_for_good(reason)
        self._enter(state, reason)
        self.requests.refuse(reason)

    # STARTING and RECOVERING.

    def _try_to_join(self, peers: Peers, proposal: Proposal | None = None) -> None:
        try:
            if self._settings.download_only:
                self._download(peers)
            else:
                self._join(peers, proposal)
        except Exception as error:
            # At the start, a refusal means a wrong setting. Later, the right worker may yet return.
            passing = isinstance(error, StageError) and not error.permanent
            if self.state is not SupervisorState.RECOVERING and not passing:
                raise
            if not isinstance(error, EXPLAINED_ERRORS) and self._is_news(error):
                log_fault("the stages could not be joined", error)
            self._unreachable_since = self._unreachable_since or time.monotonic()
            self._report_outage(self.state, error)
            self._pause_before_retry()

    def _pause_before_retry(self) -> None:
        with self._state_changed:
            closed = self._state_changed.wait_for(lambda: self.state is SupervisorState.CLOSED, RETRY_SECONDS)
        if not closed:
            self._local.check(revive=self.state is SupervisorState.RECOVERING)

    def _download(self, peers: Peers) -> None:
        self.cluster.download(peers, self._progress("stage 0"))
        if self._draft_model:
            self._draft_model.download(self.cluster.assignments[0], self._progress("draft model"))
        self._stop(SupervisorState.DOWNLOADED, "the engine was started only to download")

    def _join(self, peers: Peers, proposal: Proposal | None) -> None:
        """Ends in SERVING only once a token has crossed every stage."""
        self._pipeline = None  # It holds the old weights.
        pipeline = self.cluster.join(
            peers, self._progress("stage 0"), self._seconds_since_loss(), proposal=proposal, gathered=self._gathered
        )
        if not pipeline.has_kept_caches:
            self._caches_kept = False
        first_stage = self.cluster.assignments[0]
        if self._draft_model and not self._draft_model.is_loaded(first_stage):
            self._caches_kept = False
            self._draft_model.load(first_stage, self._progress("draft model"))
        self._bars.close()

        if self.scheduler:
            self._resume(self.scheduler, pipeline, peers)
            self._report_return(grown=proposal is not None)
        else:
            self.scheduler = self._new_scheduler(pipeline, self._measure_costs(pipeline, peers))
        self._pipeline = pipeline
        self._unreachable_since = None
        self._outage = None
        self._caches_kept = True
        self.requests.accept()
        self._enter(SupervisorState.SERVING)

    def _gathered(self) -> None:
        """Every worker answers, so a lost one is no longer the trouble. A refusal stands until they have loaded."""
        outage = self._outage
        if isinstance(outage, StageError) and not outage.permanent:
            workers = ", ".join(remote.address for remote in self.cluster.remotes)
            self._enter(self.state, f"the model is loading{f' here and on {workers}' if workers else ''}")

    def _is_news(self, error: Exception) -> bool:
        return self._outage is None or str(error) != str(self._outage)

    def _resume(self, scheduler: Scheduler, pipeline: Pipeline, peers: Peers) -> None:
        if not self._caches_kept:
            scheduler.start_over(**self._capacity(pipeline))
        if self._caches_kept or self._measured_on == (peers.addresses, self.cluster.assignments, self.cluster.relays):
            pipeline.trip(scheduler.probe())
        else:
            scheduler.costs = self._measure_costs(pipeline, peers)

    def _report_return(self, grown: bool) -> None:
        if grown:
            workers = ", ".join(remote.address for remote in self.cluster.remotes)
            log.info("the pipeline has grown; the workers are now: %s", workers)
        elif self._caches_kept:
            self._stats.recoveries["reconnect"] += 1
            log.info("every stage is back, with its KV")
        else:
            self._stats.recoveries["replay"] += 1
            log.info("every stage is back, and the KV will be rebuilt")

    def _measure_costs(self, pipeline: Pipeline, peers: Peers) -> CostModel:
        """Its probes overwrite KV, so it must not run while any is being kept."""
        cluster = self.cluster
        if cluster.remotes:
            log.info("timing the stages and their links")
        config = self._host.checkpoint.config
        first = cluster.assignments[0]
        costs = measure(
            pipeline.trip,
            cluster.machines,
            config.vocab_size,
            first.max_context,
            first.decode_rows,
            selectivity_of(config),
            first.records,
        )
        self._measured_on = (peers.addresses, cluster.assignments, cluster.relays)
        return costs

    def _capacity(self, pipeline: Pipeline) -> dict[str, Any]:
        first_stage = self.cluster.assignments[0]
        recurrent = [StateSizes(first_stage.states, first_stage.records)]
        if self._draft_model:
            recurrent.append(self._draft_model.state_sizes(first_stage))
        return {
            "recurrent": recurrent,
            "lanes": first_stage.lanes,
            "pages": first_stage.pages,
            "prompt_rows": first_stage.rows,
            "streamed_prompt": pipeline.streamed_prompt,
            "has_page": self.cluster.has_page if pipeline.keeps_pages else None,
        }

    def _new_scheduler(self, pipeline: Pipeline, costs: CostModel) -> Scheduler:
        library = speculation_library(self._host.cache_dir)
        return Scheduler(
            **self._capacity(pipeline),
            costs=costs,
            clock=time.monotonic,
            stats=self._stats,
            memories=Memories(library, self._indexer) if library else None,
        )

    def _progress(self, who: str) -> Progress:
        def report(activity: str, done: int, total: int) -> None:
            if self.state is SupervisorState.CLOSED:
                raise StageError(CLOSED)
            if self.state is SupervisorState.STARTING:
                self._unreachable_since = None  # Every stage has answered, or nothing would be loading.
            self._bars.of(who)(activity, done, total)

        return report

    def _seconds_since_loss(self) -> float:
        """Zero while STARTING, when hosts come in any order and none is given up."""
        if self.state is SupervisorState.STARTING or self._unreachable_since is None:
            return 0.0
        return time.monotonic() - self._unreachable_since

    def _report_outage(self, state: SupervisorState, error: Exception) -> None:
        """Ends the epoch, and enters a state that will join the stages again."""
        self.cluster.leave()
        self._bars.close()
        if self.state is SupervisorState.CLOSED:
            return
        if self._is_news(error):
            log.warning("%s; trying again", error)
        self._outage = error
        self._enter(state, str(error))
        if state is SupervisorState.STARTING or self._seconds_since_loss() >= self._settings.stage_timeout:
            self.requests.refuse(str(error))
        if self.scheduler:
            self.requests.hand_over(self.scheduler)

    # SERVING and DRAINING.

    def _serve_until_change(self, growth: Growth) -> Proposal | None:
        scheduler = self.scheduler
        pipeline = self._pipeline
        assert scheduler and pipeline
        core = EngineCore(scheduler, pipeline, self._deliver, self._drafting(scheduler))
        try:
            return self._serve(core, scheduler, pipeline, growth)
        except StageError as error:
            self._recover_from_loss(core, scheduler, error)
        except Exception as error:
            self._recover_from_fault(scheduler, pipeline, error)
        return None

    def _grow(self, peers: Peers, proposal: Proposal) -> None:
        assert self.scheduler
        self.scheduler.interrupt()
        self._unreachable_since = time.monotonic()
        self._enter(SupervisorState.RECOVERING, "the pipeline is growing")
        self._try_to_join(peers, proposal)  # If that fails, the next attempt is with the old workers.

    def _drafting(self, scheduler: Scheduler) -> Drafting | None:
        if not self._draft_model:
            return None
        assert self._draft_model.costs
        return Drafting(scheduler, self._draft_model.costs, self._draft_model.run, self._draft_model.transfer)

    def _serve(self, core: EngineCore, scheduler: Scheduler, pipeline: Pipeline, growth: Growth) -> Proposal | None:
        """Returns a better pipeline, at a moment when it can be switched to."""
        self._fail_overlong_requests(scheduler)
        planned_change: StageError | None = None
        while self.state in SERVING_STATES:
            self._woken.clear()
            if self.requests.hand_over(scheduler):
                self._fail_overlong_requests(scheduler)
            if self.state is SupervisorState.SERVING:
                planned_change = pipeline.leaving_worker()
                if planned_change:
                    self._enter(SupervisorState.DRAINING)
            proposal = None if planned_change else growth.proposal
            # A reply that was pre-empted has begun, and must end on the same hosts.
            may_switch = proposal and not any(sequence.started for sequence in scheduler.queues.waiting)
            if may_switch and not core.running_requests():
                return proposal
            core.set_admitting(not planned_change and not (may_switch and growth.holds_requests()))
            worked = core.step()
            if self._saves_heard and not worked and not core.awaited():
                with contextlib.suppress(StageError):
                    pipeline.await_transfers(LAST_SAVES_SECONDS)
                self._saves_heard.set()
                with self._state_changed:
                    self._state_changed.wait_for(lambda: self.state is SupervisorState.CLOSED)
                return None
            if planned_change and not core.running_requests():
                raise planned_change
            if not worked and not (may_switch and not core.running_requests()):
                self._wait_for_news(core, pipeline)
        return None

    def _fail_overlong_requests(self, scheduler: Scheduler) -> None:
        """A request may have been checked against the context of stages that have since been lost."""
        context = self.cluster.assignments[0].max_context
        while overlong := scheduler.limit_context(context):
            error = StageError(f"the stages that are left hold a context of only {context} tokens")
            self.requests.fail(overlong, error)
            self.requests.hand_over(scheduler)

    def _wait_for_news(self, core: EngineCore, pipeline: Pipeline) -> None:
        awaited = core.awaited()
        if awaited is None:
            self._woken.wait()
            return
        deadline = awaited.since + self._settings.stage_timeout
        if not self._woken.wait(deadline - time.monotonic()):
            raise pipeline.silence(awaited.id)

    def _deliver(self, update: Update, arrived: float) -> None:
        if update.tokens:
            self._fruitless_losses = 0
        self.requests.deliver(update, arrived)

    def _recover_from_loss(self, core: EngineCore, scheduler: Scheduler, error: StageError) -> None:
        """Requests keep their tokens and wait, except those that would only meet the same fault again."""
        # A permanent error that names no lane is most likely due to a window in flight, or else to the draft model's.
        suspects = core.requests_in(error.lanes) or core.requests_in_flight() or core.running_requests()
        scheduler.interrupt()
        if len(self.requests) > 0:
            self._fruitless_losses += 1
        self._unreachable_since = time.monotonic() - error.silent
        self._report_outage(SupervisorState.RECOVERING, error)
        if self._fruitless_losses > MOST_FRUITLESS:
            self.requests.fail_all(StageError(str(error)))
            self._fruitless_losses = 0
        elif error.permanent:
            self.requests.fail(suspects, StageError(str(error)))

    def _recover_from_fault(self, scheduler: Scheduler, pipeline: Pipeline, error: Exception) -> None:
        """After a bug, nothing that the scheduler holds can be trusted. Its requests end, and a new one takes over."""
        log_fault("the scheduler failed", error)
        failure = ReplyError(f"the scheduler failed ({type(error).__name__})")
        self.scheduler = self._new_scheduler(pipeline, scheduler.costs)
        self._caches_kept = False
        self._unreachable_since = time.monotonic()
        self.requests.fail_all(failure)
        self._report_outage(SupervisorState.RECOVERING, failure)
