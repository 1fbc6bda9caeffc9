"""Show a running server's stages, links, caches and requests, and what limits it now."""

import contextlib
from collections.abc import Iterator

from engine.cli import flags
from engine.cli.client import Connection, Json
from engine.cli.tables import size_text, table
from engine.config.settings import API_KEYS
from engine.errors import SettingsError, printable


def main() -> None:
    parser = flags.Parser("engine.status", __doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: http://127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="KEY", help=f"default: ${API_KEYS}")
    given = vars(parser.parse_args())
    with flags.command(), contextlib.closing(Connection(given["url"], given.get("api_key"))) as server:
        try:
            print("\n\n".join(sections(server.get("/status"))))
        except (LookupError, TypeError):
            raise SettingsError(f"{server.url} is not a Farstage server of this release") from None


def sections(status: Json) -> Iterator[str]:
    yield printable(f"{status['model']}: {status['trouble'] or 'serving, with speculation ' + status['speculation']}")
    if status["progress"]:
        rows = [[task["who"], task["activity"], f"{task['done'] / task['total']:.0%}"] for task in status["progress"]]
        yield table(["Host", "Doing", "Done"], rows)
    if status["stages"]:
        yield table(["Stage", "Host", "Device", "Layers", "Compute"], map(_stage, enumerate(status["stages"])))
    if status["links"]:
        yield table(["Link", "Round trip", "Rate", "Sent"], map(_link, status["links"]))
    if cache := status["cache"]:
        disk = f"{cache['disk_tokens']:,} of them from disk" if cache["on_disk"] else "and none is kept on disk"
        yield (
            f"KV: {cache['used']:,} tokens in use and {cache['cached']:,} cached, of {cache['tokens']:,}\n"
            f"Prompts: {cache['hit_tokens']:,} of {cache['prompt_tokens']:,} tokens came from the cache, {disk}"
        )
        yield f"Requests: {len(status['running'])} running, {status['waiting']} waiting"
    if status["running"]:
        yield table(["Prompt", "Read", "Written", "Trips"], map(_request, status["running"]))
    if status["limit"]:
        yield printable(f"Limit: {status['limit']}")


def _stage(numbered: tuple[int, Json]) -> list[str]:
    number, stage = numbered
    first, last = stage["layers"]
    return [
        str(number),
        stage["address"] or "this one",
        stage["platform"],
        f"{first}-{last}",
        f"{stage['seconds']:.1f} s",
    ]


def _link(link: Json) -> list[str]:
    rate = f"{link['mbps']:,.0f} Mbit/s" if link["mbps"] else ""
    return [f"{link['from']} to {link['to']}", f"{link['round_trip_ms']:.1f} ms", rate, size_text(link["sent_bytes"])]


def _request(request: Json) -> list[str]:
    return [f"{request[name]:,}" for name in ("prompt", "processed", "written", "trips")]
