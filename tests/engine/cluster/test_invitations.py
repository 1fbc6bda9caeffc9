"""`--invite` and `farstage join`: one line, and each way in which it can be refused."""

import contextlib
import http.server
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from bench.serving.router import Path as LinkPath
from engine import SettingsError
from engine.cli import invite, join
from engine.cluster import friend as friends
from engine.cluster import guests
from engine.cluster.friend import Friend, OwnCopies
from engine.cluster.invitations import Invitations
from engine.config.settings import HostSettings, Settings
from engine.core.service import Service
from models.checkpoint.checkpoint import is_on_hub
from tests.helpers import PATIENCE, Process, free_port, own_cache_dir, wait_for
from tests.in_process import run_main
from tests.models.test_hub import Hub
from tests.networks import network_or_skip
from tests.workers import fake_stages
from transport import stage_pb2 as pb
from transport.guest_keys import GuestKey
from transport.stream import LinkError
from transport.streams import PROTOCOL, dial
from transport.tokens import Token

TOKEN = Token("home.example.org:7000", bytes(range(16)), bytes(range(16, 32)))
RELEASED = "fs1caireeyuculbogazdinryhi6d4aacaqdaqcqmbyibefawdanbyhwq33nmuxgk6dbnvygyzjon5zgoorxgaydbq2oropa"


def test_a_token_of_version_1_keeps_its_meaning():
    assert Token.parse(RELEASED) == TOKEN


@pytest.mark.parametrize("seed", range(5))
def test_a_token_survives_a_chat_program(seed):
    choose = random.Random(seed)
    text = list(TOKEN.text.upper() if seed % 2 else TOKEN.text)
    for noise in "\n", "\r\n> ", " ", "\u200b", "-\n", "\xa0":
        text.insert(choose.randrange(len(text)), noise)
    assert Token.parse(f"\u201c`farstage join {''.join(text)}`\u201d. Thanks, see you at 8") == TOKEN


def test_any_damaged_token_gets_a_sentence():
    text = TOKEN.text
    for place in range(3, len(text) - 1):  # The last letter has bits that stand for nothing.
        for damaged in text[:place], text[:place] + text[place + 1 :], text[:place] + "7" + text[place + 1 :]:
            if damaged != text:
                with pytest.raises(ValueError, match="damaged or cut short"):
                    Token.parse(damaged)
    with pytest.raises(ValueError, match="later release"):
        Token.parse(text.replace("fs1", "fs2", 1))
    done = run_main(join.main, "hello")
    assert (done.returncode, done.stderr.startswith("error: that is not a token")) == (1, True)


@pytest.mark.parametrize("name", ["/etc", "~/m", "../m", "a/../b", "a/b:../c", "./a/b", "a/b/c", "a", "", "own/copy"])
def test_stage_0_can_name_no_path(name, tmp_path, monkeypatch):
    (tmp_path / "own" / "copy").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert is_on_hub("unsloth/GLM-4.7-GGUF:Q4_K_M") and not is_on_hub(name)


class Home:
    """A stage 0 in this process, and friends on threads."""

    def __init__(self, stack, model, cache_dir, tmp_path, workers):
        self._stack, self._model = stack, model
        self._own_dir = lambda name: own_cache_dir(cache_dir, tmp_path / name)
        self.cache_dir = self._own_dir("stage 0")
        self.settings = Settings(
            model=model, cache_dir=self.cache_dir, invite=f"127.0.0.1:{free_port()}", workers=workers
        )
        self._threads = stack.enter_context(ThreadPoolExecutor())
        self.service = stack.enter_context(contextlib.closing(Service(self.settings)))

    def token(self, number=0):
        book = Invitations(self.cache_dir).read()
        return Token.parse(book.line(book.invitations[number]))

    def join(self, name, token, has_copy=True):
        own = OwnCopies(str(self._model) if has_copy else None)
        friend = Friend(token, HostSettings(cache_dir=self._own_dir(name), drain_timeout=0), own, name, lambda: None)
        self._stack.callback(friend.stop)
        return self._threads.submit(friend.run)

    def workers(self):
        return [stage.address for stage in self.service.snapshot().stages[1:]] if not self.service.trouble else None


@pytest.fixture
def home(model, cache_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(friends, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(guests, "LOOK_SECONDS", 0.1)
    with fake_stages(), contextlib.ExitStack() as stack:
        yield lambda workers=None: Home(stack, model, cache_dir, tmp_path, workers)


def test_one_friends_invitation_is_withdrawn_and_the_other_stays(home, says, capsys, caplog):
    home = home(workers=2)
    lines = capsys.readouterr().out.splitlines()
    assert [Token.parse(line) for line in lines] == [home.token(0), home.token(1)]
    ann, bob = home.join("ann", home.token(0)), home.join("bob", home.token(1))
    wait_for(lambda: home.workers() == ["ann", "bob"])

    for arguments in ("new", "cy"), ("withdraw", "friend-1"):
        assert run_main(invite.main, *arguments, "--cache-dir", home.cache_dir).returncode == 0
    assert "has been withdrawn" in str(ann.exception(PATIENCE))
    assert "has been withdrawn" in str(home.join("again", home.token(0)).exception(PATIENCE))
    home.join("cy", Token.parse(capsys.readouterr().out.splitlines()[0]))
    wait_for(lambda: sorted(home.workers() or ()) == ["bob", "cy"])
    assert not bob.done() and "worker bob has left" not in caplog.text
    assert "fs1" not in caplog.text and "did not show" not in caplog.text
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in home.cache_dir.glob("invitations-v1/*"))


def test_a_wrong_token_is_refused_in_words_on_both_sides(home, says):
    home = home()
    right = home.token()
    anothers = Token(right.address, TOKEN.pin, right.secret)
    assert "for another stage 0" in str(home.join("ann", anothers).exception(PATIENCE))
    says("did not show our cluster key, or an invitation of ours")
    guessed = Token(right.address, right.pin, TOKEN.secret)
    assert "does not take this invitation" in str(home.join("bob", guessed).exception(PATIENCE))
    unmade = Token(right.address, right.pin, Invitations(home.cache_dir).read().secret(5))
    assert "does not know this invitation" in str(home.join("cy", unmade).exception(PATIENCE))


def test_another_release_is_refused_in_words(home, says, monkeypatch):
    home = home()
    monkeypatch.setattr(friends, "PROTOCOL", PROTOCOL + 1)
    assert "run the same Farstage release" in str(home.join("ann", home.token()).exception(PATIENCE))
    says("run the same Farstage release")


def test_a_closed_port_and_a_private_address_are_explained(home, says):
    home = home()
    says("127.0.0.1 leads only to the machine that dials it; for a friend elsewhere")
    home.join("ann", Token(f"127.0.0.1:{free_port()}", TOKEN.pin, TOKEN.secret))
    says("connection refused; either it is not running, or you cannot reach it")


def test_a_path_of_stage_0s_is_never_named_or_followed(home, says, model, caplog, monkeypatch):
    def naming_a_path(*given, own=guests._offer):
        offer = own(*given)
        assert not offer.model
        offer.model, offer.commit = str(model), "a" * 40
        return offer

    monkeypatch.setattr(guests, "_offer", naming_a_path)
    home = home()
    home.join("ann", home.token(), has_copy=False)
    says("friend-1 cannot serve the model: it is not a Hugging Face id")
    assert not home.service.join_server.workers()


def test_a_friend_cannot_pass_for_stage_0(home):
    home = home(workers=2)
    first, second = (GuestKey(home.token(number).secret) for number in range(2))
    with pytest.raises(LinkError):
        dial(
            home.token().address,
            pb.Open(protocol=PROTOCOL, purpose=pb.Open.OFFER),
            None,
            first.credentials(second.authority()),
        )


@pytest.mark.parametrize(
    "flags", [{"invite": "0.0.0.0:7000"}, {"invite": "a:0"}, {"invite": "a b:1"}, {"invite": "a:1", "local_stages": 2}]
)
def test_an_invitation_that_could_not_work_is_refused(flags):
    with pytest.raises(SettingsError, match="--invite"):
        Settings.parse(**flags)


def test_two_homes_serve_from_one_line_and_the_friend_follows(alphabet_model, model, cache_dir, tmp_path):
    homes = [own_cache_dir(cache_dir, tmp_path / name) for name in ("mine", "theirs")]
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(network_or_skip(LinkPath(rtt_ms=4)))
        address = network.address(0)
        with network.inside(0):
            hub = stack.enter_context(http.server.ThreadingHTTPServer((address, 0), Hub))
        hub.sent, hub.drops, hub.spoil, hub.headers_for = [], 0, lambda name, data: data, lambda name, data: {}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(hub.shutdown)

        def start(host, module, *arguments):
            environment = {"HF_ENDPOINT": f"http://{address}:{hub.server_port}", "HF_HOME": str(homes[host] / "hf")}
            environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(homes[host] / "hf"), "NO_PROXY": "*"}
            with network.inside(host):
                arguments = *arguments, "--cache-dir", homes[host]
                return stack.enter_context(Process(*arguments, module=module, environment=environment, fresh=True))

        def serve(name, folder, commit):
            hub.folder, hub.commit = folder, commit * 40
            return start(0, "engine.serve", "--model", name, "--invite", f"{address}:7000", "--max-batch", 1)

        def chat(url):
            body = {"messages": [{"role": "user", "content": "0"}], "max_tokens": 4, "ignore_eos": True}
            with network.inside(0):
                assert httpx.get(f"{url}/health").json()["stages"] == 2
                return httpx.post(f"{url}/v1/chat/completions", json=body, timeout=PATIENCE).json()["usage"]

        mine = serve("example/tiny", alphabet_model, "a")
        line = wait_for(lambda: mine.stdout.seek(0) or mine.stdout.read())
        theirs = start(1, "engine.join", *line.split()[2:], "--kv-disk-gib", 0)
        theirs.says("It can read their prompts")
        theirs.says(r"downloading [\d.]+ GB")
        assert chat(mine.url())["completion_tokens"] == 4
        process = psutil.Process(theirs.popen.pid)
        assert "fs1" not in "".join([*process.cmdline(), *theirs.log, *mine.log])
        assert not [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]  # As behind NAT.

        mine.popen.kill()
        mine.popen.wait()
        mine = serve("example/tiny-too", model, "b")
        theirs.says("stage 0 serves example/tiny-too")
        url = mine.url()
        assert chat(url)["completion_tokens"] == 4

        theirs.popen.kill()
        start(1, "engine.join")
        mine.says("no KV is kept on disk")  # It has remembered its flags.
        mine.says("every stage is back")
        assert chat(url)["completion_tokens"] == 4
        assert stat.S_IMODE((homes[1] / join.KEPT).stat().st_mode) == 0o600
