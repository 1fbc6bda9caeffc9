"""Serve a model behind an OpenAI endpoint, whole or split into stages; or, with --listen, be one of the stages."""

import logging
import signal
import threading
from typing import Any

from engine import flags
from engine.errors import SettingsError
from engine.settings import HostSettings, flag
from transport.address import is_loopback, parse_address

log = logging.getLogger(__name__)

WORKER_FLAGS = {*HostSettings.model_fields, "listen", "insecure", "mtp_head"}


def main() -> None:
    parser = flags.Parser("engine.serve", __doc__)
    flags.add_host_flags(parser)
    add = parser.add_argument_group("endpoint").add_argument
    add("--host", help="default: 127.0.0.1")
    add("--port", type=int, help="default: 8000")
    add("--served-model-name", metavar="NAME", help="default: --model, as typed")
    add = parser.add_argument_group("worker").add_argument
    add("--listen", metavar="HOST:PORT", help="be a worker; stage 0 says which layers to load")
    add(
        "--insecure",
        action="store_true",
        help="listen beyond loopback, though links are neither encrypted nor authenticated",
    )
    flags.add_pipeline_flags(parser)
    flags.add_speculation_flags(parser)
    given = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with flags.command():
        if "listen" in given:
            _be_worker(given)
        else:
            _be_stage_0(given)


def _be_stage_0(given: dict[str, Any]) -> None:
    if "insecure" in given:
        raise SettingsError("--insecure lets a worker listen beyond loopback; give it with --listen")
    settings = flags.read_settings(given)
    from engine.api.server import bind, serve

    with bind(given.get("host", "127.0.0.1"), given.get("port", 8000)) as listener:
        serve(settings, listener, given.get("served_model_name", settings.model))


def _be_worker(given: dict[str, Any]) -> None:
    if foreign := sorted(given.keys() - WORKER_FLAGS):
        raise SettingsError(f"{flag(foreign[0])} is stage 0's to set, and a worker (--listen) does not take it")
    try:
        name, _ = parse_address(given["listen"])
    except ValueError as error:
        raise SettingsError(f"--listen: {error}") from None
    if not is_loopback(name) and "insecure" not in given:
        risk = "anyone who reaches that port could use this stage, and its traffic is not encrypted"
        raise SettingsError(f"--listen {given['listen']}: {risk}; use a private network and add --insecure")
    settings = HostSettings.parse(**{name: given[name] for name in HostSettings.model_fields if name in given})
    from engine.cluster.worker import Worker
    from engine.progress import Bars
    from engine.stage.host import Host
    from transport.streams import LinkError

    try:
        worker = Worker(Host(settings, given.get("mtp_head")), given["listen"], Bars())
    except LinkError as error:
        raise SettingsError(str(error)) from None
    try:
        log.info("worker listening on %s, waiting for stage 0", worker.address)
        threading.Event().wait()
    finally:
        worker.close()


if __name__ == "__main__":
    main()
