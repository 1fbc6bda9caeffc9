"""The running servers of `--url`, each with its own key and model."""

import re
from typing import NamedTuple

from bench.serving.client import Client
from bench.serving.matrix import Given
from engine.cli.client import server_url
from engine.errors import SettingsError


class Endpoint(NamedTuple):
    name: str  # Empty if it was given none.
    url: str
    key: str | None  # None for the one in the environment, and empty for no key.
    model: str | None

    @property
    def label(self) -> str:
        return self.name or re.sub("//.*@", "//", self.url)

    def connect(self) -> Client:
        client = Client(self.url, self.key, key_flag="--api-key" if self.key is None else "--url-key NAME=KEY")
        if self.model:
            client.model = self.model
        elif len(client.models) > 1:
            raise SettingsError(f"{self.label} serves {', '.join(client.models)}; choose one with --url-model")
        return client


def endpoints(given: Given) -> list[Endpoint]:
    """The key of `--api-key`, or of the environment, goes to the first server and no other."""
    named = [_named_url(entry) for entry in given["url"]]
    names = [name for name, _ in named]
    keys = _by_name("--url-key", given.get("url_key", ()), names, may_be_for_all=False)
    models = _by_name("--url-model", given.get("url_model", ()), names, may_be_for_all=True)
    found = []
    for name, url in named:
        shared_key = given.get("api_key") if server_url(url) == server_url(named[0][1]) else ""
        found.append(Endpoint(name, url, key=keys.get(name, shared_key), model=models.get(name, models.get(""))))
    return found


def _named_url(entry: str) -> tuple[str, str]:
    if "=" not in entry.partition("://")[0]:
        return "", entry
    name, _, url = entry.partition("=")
    return name, url


def _by_name(flag: str, entries: list[str], names: list[str], *, may_be_for_all: bool) -> dict[str, str]:
    """A value for every server is under the empty name. No message repeats an entry, which may be a key."""
    values = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if may_be_for_all and not equals:
            values[""] = entry
        elif name and value and name in names:
            values[name] = value
        else:
            raise SettingsError(f"{flag} takes NAME=VALUE, with the NAME of a --url NAME=URL")
    return values
