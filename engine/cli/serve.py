"""Serve a model behind an OpenAI endpoint and a chat page: whole, or split with the friends whom you invite."""

import contextlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from engine.cli import flags
from engine.cli.stopping import stoppable
from engine.config.settings import (
    API_KEYS,
    EndpointSettings,
    HostSettings,
    JobSettings,
    Settings,
    claim_platform,
    flag,
    read_key,
)
from engine.config.speculation import Speculation
from engine.errors import SettingsError
from transport.address import WORKER_ID, is_loopback, listen_on, parse_address

if TYPE_CHECKING:
    from engine.api.http_server import HttpServer
    from engine.stage.host import Host

log = logging.getLogger(__name__)

WORKER_FLAGS = {*HostSettings.model_fields, "listen", "join", "worker_id", "insecure", "draft_head"}
LOOK_SECONDS = 0.2  # Between a worker's looks at whether it can go on.


def main() -> None:
    given = vars(_parser().parse_args())
    with flags.command(), stoppable():
        own = flags.read(HostSettings, given)
        claim_platform(own)
        if read_key(own) and own.cluster_key and own.cluster_key.expanduser().stat().st_mode & 0o077:
            log.warning("warning: other users can read %s; `chmod 600` it", own.cluster_key)
        if "worker_id" in given and "join" not in given:
            raise SettingsError("--worker-id names a worker that only dials out; give it with --join")
        if given.keys() & JobSettings.model_fields.keys():
            _be_in_job(given, own)
        elif _is_worker(given):
            _check_worker(given, WORKER_FLAGS)
            from engine.stage.host import Host

            _be_worker(given, Host(own, given.get("draft_head")))
        else:
            settings = flags.read_settings(given)
            if settings.cluster_key and settings.stages < 2:
                raise SettingsError("--cluster-key is for the links between stages, and there is only one stage")
            with _http_server(given, own) as http:
                _be_stage_0(given, settings, http, None)


def _parser() -> flags.Parser:
    parser = flags.Parser("engine.serve", __doc__, usage="farstage serve [--model MODEL] [--invite HOST:PORT] [FLAGS]")
    flags.add_fields(parser, "to begin with", "model", "invite", "workers", "wire_dtype", "port", "api_key")
    flags.add_host_flags(parser)
    flags.add_fields(parser, "endpoint", *EndpointSettings.model_fields, "chat_template", "drain_timeout")
    flags.add_fields(parser, "workers with addresses and a key of your own", "cluster_key", "accept", "insecure")
    add = parser.add_argument_group("being such a worker").add_argument
    add("--listen", metavar="HOST:PORT", help="be a worker; stage 0 says which layers to load")
    add("--join", metavar="HOST:PORT", help="be a worker that only dials out, to stage 0's --accept")
    add("--worker-id", metavar="NAME", help="of a worker that joins (default: one that is kept in --cache-dir)")
    flags.add_fields(parser, "a jax.distributed job: the same command on each host", *JobSettings.model_fields)
    flags.add_pipeline_flags(parser)
    flags.add_fields(parser, "speculation", *Speculation.model_fields)
    flags.add_fields(parser, "ahead of time", "download_only")
    return parser


def _endpoint(given: dict[str, Any]) -> EndpointSettings:
    inherited = [key.strip() for key in os.environ[API_KEYS].split(",")] if API_KEYS in os.environ else []
    return flags.read(EndpointSettings, given | {"api_key": [*given.get("api_key", ()), *inherited]})


@contextlib.contextmanager
def _http_server(given: dict[str, Any], own: HostSettings) -> Iterator["HttpServer | None"]:
    """Started before anything loads, so that a wrong port is refused at once, and a client is told why it must wait."""
    if "download_only" in given:
        yield None
        return
    from engine.api.http_server import HttpServer
    from engine.api.starting import starting_app

    endpoint = _endpoint(given)
    if not is_loopback(endpoint.host) and not endpoint.api_key:
        log.warning("warning: anyone who reaches %s can use the model; give --api-key", endpoint.host or "this host")
    try:
        listener = listen_on(endpoint.host, endpoint.port)
    except ValueError as error:
        raise SettingsError(f"cannot listen on {endpoint.host}:{endpoint.port}: {error}") from None
    with listener, contextlib.closing(HttpServer(starting_app(own, endpoint), listener, endpoint)) as http:
        yield http


def _be_stage_0(given: dict[str, Any], settings: Settings, http: "HttpServer | None", host: "Host | None") -> None:
    if http:
        from engine.api.server import serve

        return serve(settings, http, _endpoint(given), host)
    from engine.core.service import Service

    with contextlib.closing(Service(settings, host)) as service:
        service.wait_until_ready(math.inf)
    log.info("every stage has its layers; the same command without --download-only needs no network")


def _is_worker(given: dict[str, Any]) -> bool:
    return "listen" in given or "join" in given


def _check_worker(given: dict[str, Any], allowed: set[str]) -> None:
    if "listen" in given and "join" in given:
        raise SettingsError("--listen and --join are two ways to be a worker; give one")
    role = "listen" if "listen" in given else "join"
    if foreign := sorted(given.keys() - allowed):
        raise SettingsError(f"{flag(foreign[0])} is stage 0's to set, and a worker (--{role}) does not take it")
    try:
        name, port = parse_address(given[role])
    except ValueError as error:
        raise SettingsError(f"--{role}: {error}") from None
    if role == "join" and not port:
        raise SettingsError("--join needs the port of stage 0's --accept, which cannot be 0")
    if "worker_id" in given and not WORKER_ID.fullmatch(given["worker_id"]):
        raise SettingsError("--worker-id is 1 to 64 ASCII letters, digits, dots, hyphens and underscores")
    if not is_loopback(name) and not given.keys() & {"insecure", "cluster_key"}:
        who = "anyone who reaches that port" if role == "listen" else "whoever answers there"
        risk = f"{who} could use this stage, and its traffic is not encrypted"
        raise SettingsError(
            f"--{role} {given[role]}: {risk}; give --cluster-key, or on a private network add --insecure"
        )


def _be_worker(given: dict[str, Any], host: "Host") -> None:
    from engine.cluster.worker import Worker
    from engine.cluster.worker_id import kept_worker_id
    from engine.progress import Bars
    from transport.stream import LinkError

    terminations: list[int] = []  # Not an Event, whose lock the interrupted thread might hold.
    with contextlib.ExitStack() as stack:
        try:
            if "join" in given:
                worker_id = given.get("worker_id") or stack.enter_context(kept_worker_id(host.cache_dir))
                worker = Worker(host, given["join"], Bars(), join_as=worker_id)
            else:
                worker = Worker(host, given["listen"], Bars())
        except LinkError as error:
            raise SettingsError(str(error)) from None
        stack.callback(worker.close)
        stop_at_once = signal.signal(signal.SIGTERM, lambda number, _: terminations.append(number))
        if "listen" in given:
            log.info("worker listening on %s, waiting for stage 0", worker.address)
        while not terminations:
            time.sleep(LOOK_SECONDS)
            if worker.fatal:
                raise SettingsError(str(worker.fatal))
        signal.signal(signal.SIGTERM, stop_at_once)
        log.info("shutting down once stage 0 has finished its replies")
        worker.drain(host.machine.settings.drain_timeout)


def _be_in_job(given: dict[str, Any], own: HostSettings) -> None:
    job_settings = flags.read(JobSettings, given)
    is_worker = _is_worker(given)
    if is_worker:
        _check_worker(given, {*WORKER_FLAGS, *JobSettings.model_fields, "stage_timeout"})
    if "local_stages" in given:
        raise SettingsError("--local-stages and a job are two ways to get stages; give one")
    # All that does not depend on the number of stages is checked before any host waits for another.
    insecure = "insecure" in given
    if "accept" not in given:
        given = {name: value for name, value in given.items() if name != "insecure"}  # It is for the job's own ports.
    later = "split", "wire_dtype", "link_row_width"
    early = flags.read_settings({name: value for name, value in given.items() if name not in later})
    from engine.cluster.multihost.job import Job

    job = Job(job_settings, own, early.stage_timeout, insecure)
    serves_http = job.first and not is_worker
    with job.membership(), _http_server(given, own) if serves_http else contextlib.nullcontext() as http:
        host, stages = job.form(given.get("draft_head"), one_stage=is_worker)
        if not job.first:
            threading.Event().wait()
        elif is_worker:
            _be_worker(given, host)
        else:
            _be_stage_0(given, flags.read_settings(given | {"peers": (*stages, *early.peers)}), http, host)
