import httpx
import pytest

from engine.core.service import Service
from tests.engine.api import protocols, scripted
from tests.helpers import PATIENCE, served


@pytest.fixture(scope="module")
def reciter(tmp_path_factory, cache_dir):
    """A client of a server that recites `protocols.SCRIPTS`, and the bias that picks each."""
    folder = tmp_path_factory.mktemp("reciter")
    picks = scripted.write(folder, protocols.SCRIPTS.values())
    template = folder / "template.jinja"
    template.write_text(protocols.TEMPLATE)
    with served(folder, cache_dir, chat_template=template) as url, httpx.Client(base_url=url, timeout=PATIENCE) as http:
        yield http, picks


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def asker_of(request, reciter, monkeypatch):
    """Makes an `Asker` for a protocol."""
    prepare = Service.prepare

    def make(protocol):
        def spy(service, prompt, *arguments, **options):
            asker.prompt = list(prompt.tokens)
            return prepare(service, prompt, *arguments, **options)

        asker = protocols.Asker(*reciter, protocol, stream=request.param)
        monkeypatch.setattr(Service, "prepare", spy)
        return asker

    return make


@pytest.fixture(params=protocols.ROUTES)
def asker(request, asker_of):
    return asker_of(request.param)
