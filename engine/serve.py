"""Serve a model behind an OpenAI endpoint, whole or split into stages; or, with --listen, be one of the stages."""

import contextlib
import logging
import math
import signal
import socket
import threading
from typing import TYPE_CHECKING, Any

from engine import flags
from engine.errors import SettingsError
from engine.settings import EndpointSettings, HostSettings, JobSettings, Settings, claim_platform, flag
from transport.address import is_loopback, listen_on, parse_address

if TYPE_CHECKING:
    from engine.stage.host import Host

log = logging.getLogger(__name__)

WORKER_FLAGS = {*HostSettings.model_fields, "listen", "insecure", "mtp_head"}


def main() -> None:
    parser = flags.Parser("engine.serve", __doc__)
    flags.add_host_flags(parser)
    add = parser.add_argument_group("endpoint").add_argument
    add("--host", help="default: 127.0.0.1")
    add("--port", type=int, help="default: 8000")
    add("--served-model-name", metavar="NAME", help="default: --model, as typed")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own")
    add("--cors-origin", action="append", metavar="ORIGIN", help="let pages from there call us; * for any. Repeatable")
    add = parser.add_argument_group("worker").add_argument
    add("--listen", metavar="HOST:PORT", help="be a worker; stage 0 says which layers to load")
    add(
        "--insecure",
        action="store_true",
        help="listen beyond loopback, though links are neither encrypted nor authenticated",
    )
    flags.add_job_flags(parser)
    flags.add_pipeline_flags(parser)
    parser.add_argument("--download-only", action="store_true", help="have every stage download its layers, then exit")
    flags.add_speculation_flags(parser)
    given = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with flags.command():
        own = flags.read(HostSettings, given)
        claim_platform(own)
        if given.keys() & JobSettings.model_fields.keys():
            _be_in_job(given, own)
        elif "listen" in given:
            _check_worker(given, WORKER_FLAGS)
            from engine.stage.host import Host

            _be_worker(given["listen"], Host(own, given.get("mtp_head")))
        elif "insecure" in given:
            raise SettingsError("--insecure lets a worker or a job listen beyond loopback; give it with --listen")
        else:
            settings = flags.read_settings(given)
            with _port(given) as listener:
                _be_stage_0(given, settings, listener, None)


def _port(given: dict[str, Any]) -> contextlib.AbstractContextManager[socket.socket | None]:
    """Taken before anything loads, so that a wrong one is refused at once."""
    if "download_only" in given:
        return contextlib.nullcontext()
    endpoint = flags.read(EndpointSettings, given)
    try:
        return listen_on(endpoint.host, endpoint.port)
    except ValueError as error:
        raise SettingsError(f"cannot listen on {endpoint.host}:{endpoint.port}: {error}") from None


def _be_stage_0(given: dict[str, Any], settings: Settings, listener: socket.socket | None, host: "Host | None") -> None:
    if listener:
        from engine.api.server import serve

        return serve(settings, listener, flags.read(EndpointSettings, given), host)
    from engine.service import Service

    with contextlib.closing(Service(settings, host)) as service:
        service.wait_until_ready(math.inf)
    log.info("every stage has its layers; the same command without --download-only needs no network")


def _check_worker(given: dict[str, Any], allowed: set[str]) -> None:
    if foreign := sorted(given.keys() - allowed):
        raise SettingsError(f"{flag(foreign[0])} is stage 0's to set, and a worker (--listen) does not take it")
    try:
        name, _ = parse_address(given["listen"])
    except ValueError as error:
        raise SettingsError(f"--listen: {error}") from None
    if not is_loopback(name) and "insecure" not in given:
        risk = "anyone who reaches that port could use this stage, and its traffic is not encrypted"
        raise SettingsError(f"--listen {given['listen']}: {risk}; use a private network and add --insecure")


def _be_worker(address: str, host: "Host") -> None:
    from engine.cluster.worker import Worker
    from engine.progress import Bars
    from transport.streams import LinkError

    try:
        worker = Worker(host, address, Bars())
    except LinkError as error:
        raise SettingsError(str(error)) from None
    with contextlib.closing(worker):
        log.info("worker listening on %s, waiting for stage 0", worker.address)
        threading.Event().wait()


def _be_in_job(given: dict[str, Any], own: HostSettings) -> None:
    job_settings, is_worker = flags.read(JobSettings, given), "listen" in given
    if is_worker:
        _check_worker(given, {*WORKER_FLAGS, *JobSettings.model_fields, "stage_timeout"})
    if "local_stages" in given:
        raise SettingsError("--local-stages and a job are two ways to get stages; give one")
    # All that does not depend on the number of stages is checked before any host waits for another.
    early = flags.read_settings({name: value for name, value in given.items() if name not in ("split", "wire_dtype")})
    from engine.cluster.job import Job

    job = Job(job_settings, own, early.stage_timeout, "insecure" in given)
    with job.membership(), _port(given) if job.first and not is_worker else contextlib.nullcontext() as listener:
        host, stages = job.form(given.get("mtp_head"), one_stage=is_worker)
        if not job.first:
            threading.Event().wait()
        elif is_worker:
            _be_worker(given["listen"], host)
        else:
            _be_stage_0(given, flags.read_settings(given | {"peers": (*stages, *early.peers)}), listener, host)


if __name__ == "__main__":
    main()
