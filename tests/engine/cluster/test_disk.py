"""KV on disk, from end to end: cached equals cold, whatever becomes of the hosts and their files."""

import contextlib
import errno
import os
import random
import shutil
import stat

import httpx
import pytest

from engine import Engine, Sampling, Speculation
from engine.core.draft_model import DraftModel
from engine.stage.disk import page_file
from engine.stage.disk.page_folder import PageFolder, stored_pages
from models.limits import PAGE_SIZE
from tests import tiny
from tests.helpers import Process, finish, free_port, metric, own_cache_dir, random_tokens, wait_for
from tests.in_process import buckets
from tests.workers import fake_stages, worker_here

PAGES = 20
PROMPT = random_tokens(PAGES * PAGE_SIZE + 3)
SAMPLING = Sampling(temperature=0.8, seed=3, max_tokens=10, frequency_penalty=0.2, logprobs=3, ignore_eos=True)


@pytest.fixture
def homes(cache_dir, tmp_path):
    return [own_cache_dir(cache_dir, tmp_path / f"host {host}") for host in range(3)]


@pytest.fixture
def fake():
    with fake_stages():
        yield


def files_of(home):
    return sorted((home / "kv-v1").glob("*/??/*"))


@contextlib.contextmanager
def engine_on(model, homes, worker_settings=None, **settings):
    """Every host saves what it has as this ends."""
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(worker_here(model, home, **worker_settings or {})) for home in homes[1:]]
        yield stack.enter_context(Engine(model, cache_dir=homes[0], peers=peers, max_batch=2, **settings))


def ask(llm, prompt=PROMPT, speculation=None, **fields):
    pieces = list(llm.complete(prompt, SAMPLING, speculation, **fields))
    return [entry for piece in pieces for entry in piece.logprobs], pieces[-1].timings


def once(model, homes, **settings):
    with engine_on(model, homes, **settings) as llm:
        text, timings = ask(llm)
    return text, timings.cache_disk_n // PAGE_SIZE


def flip(path, choose):
    data = bytearray(path.read_bytes())
    data[choose.randrange(len(data))] ^= 1 << choose.randrange(8)
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "dropped": lambda path, choose: path.unlink(),
    "truncated": lambda path, choose: os.truncate(path, choose.randrange(path.stat().st_size)),
    "zeroed": lambda path, choose: path.write_bytes(bytes(path.stat().st_size)),
    "another page's": lambda path, choose: shutil.copy(
        choose.choice([each for each in path.parents[1].glob("??/*") if each != path]), path
    ),
}


@pytest.mark.parametrize("stage", range(3))
def test_a_damaged_page_on_any_stage_is_only_a_miss_and_is_written_again(model, homes, fake, stage):
    expected, _ = once(model, homes)
    choose = random.Random(stage)
    for path, damage in zip(choose.sample(files_of(homes[stage]), len(DAMAGE)), DAMAGE.values(), strict=True):
        damage(path, choose)
    assert once(model, homes) == (expected, PAGES - len(DAMAGE))
    assert once(model, homes) == (expected, PAGES)


def test_a_file_that_lacks_a_record_and_has_a_damaged_one_is_written_anew(tmp_path):
    ours, other = (page_file.PageFile(tmp_path / "model", bytes([number]) * 32) for number in (1, 2))
    for file in ours, other:
        file.append({"kv/0": b"0"})
    shutil.copy(other.path, ours.path)
    sizes = {"kv/0": 1, "kv/1": 1}
    assert ours.read(sizes) is None
    ours.append(dict.fromkeys(ours.missing(sizes), b"1"))
    assert ours.read(sizes) == dict.fromkeys(sizes, b"1")


def test_pages_are_sealed_and_their_owners_alone(model, homes, fake):
    with engine_on(model, homes[:2]) as llm:
        ask(llm, cache_salt="one")
        assert ask(llm, cache_salt="two")[1].cache_n == 0
    files = files_of(homes[1])
    assert len({path.read_bytes()[-100:] for path in files}) == len(files) == 2 * PAGES
    # A fake layer's values have five zero bytes each.
    assert not any(bytes(5) in path.read_bytes() for path in files)
    for home in homes[:2]:
        assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home / "kv-v1").rglob("*"))
    assert {path.name for path in (homes[1] / "kv-v1").iterdir() if path.is_file()} <= {"bytes", "lock"}
    (homes[0] / "kv-v1" / "key").unlink()
    with engine_on(model, homes[:2]) as llm:
        assert ask(llm, cache_salt="one")[1].cache_n == 0


def test_pages_are_kept_by_layer(model, homes, fake):
    expected, _ = once(model, homes[:2], split=[1, 3])
    size = files_of(homes[1])[0].stat().st_size
    assert once(model, homes[:2], split=[2, 2]) == (expected, 0)
    assert {path.stat().st_size for path in files_of(homes[1])} == {size}
    assert once(model, homes[:2], split=[1, 3]) == (expected, PAGES)
    assert once(model, [homes[1], homes[1]], split=[1, 3])[1] == 0
    assert once(model, [homes[1], homes[1]], split=[3, 1]) == (expected, PAGES)


@pytest.mark.parametrize("change", [{"kv_dtype": "int8"}, {"quantize": "int8"}, {"residual_dtype": "int8"}])
def test_other_arithmetic_finds_nothing(model, homes, fake, change):
    once(model, homes[:1])
    assert once(model, homes[:1], **change)[1] == 0


def test_a_lossy_cut_is_part_of_a_pages_name(model, homes, fake):
    shared = [homes[0], homes[0]]
    once(model, shared, split=[2, 2])
    assert once(model, shared, split=[2, 2], wire_dtype="compact")[1] == 0
    assert once(model, shared, split=[1, 3], wire_dtype="compact")[1] == 0
    assert once(model, shared, split=[2, 2], wire_dtype="compact")[1] == PAGES


def test_a_worker_that_keeps_none_turns_it_off(model, homes, fake, says):
    once(model, homes[:2], worker_settings={"kv_disk_gib": 0})
    says("no KV is kept on disk, since 127.0.0.1")
    assert not files_of(homes[0]) and not (homes[1] / "kv-v1").exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_only_a_miss(model, homes, fake, monkeypatch, caplog, says, code):
    def refuse(file, records):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(page_file.PageFile, "append", refuse)
        expected, _ = once(model, homes[:1])
    assert caplog.text.count("KV is not being kept") == 1
    assert once(model, homes[:1]) == (expected, 0)


def test_the_folder_stays_within_its_bound_and_drops_what_was_used_longest_ago(tmp_path):
    bound = 100_000
    folders = [PageFolder(tmp_path, bound / 2**30) for _ in range(2)]
    files = [folders[0].file(f"model {number % 2}", bytes([number]) * 32) for number in range(60)]
    for number, file in enumerate(files):
        folders[number % 2].write(file, {"kv": bytes(5000)})
        os.utime(file.path, (number, number))
        files[0].touch()
        assert sum(page.size for page in stored_pages(tmp_path / "kv-v1")) <= bound
    kept = [number for number, file in enumerate(files) if file.read({"kv": 5000})]
    assert len(kept) >= 17 and kept == [0, *range(61 - len(kept), 60)]


def test_pages_leave_the_disk_room(tmp_path, monkeypatch):
    folder = PageFolder(tmp_path, most_gib=1000)
    first, second = (folder.file("model", bytes([number]) * 32) for number in range(2))
    folder.write(first, {"kv": bytes(5000)})
    usage = shutil.disk_usage(tmp_path)._replace(total=1 << 40, free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    folder.write(second, {"kv": bytes(5000)})
    assert not files_of(tmp_path)


def test_a_prompt_that_another_has_pushed_out_of_the_pool_comes_from_disk(model, homes, fake):
    with engine_on(model, homes[:2], max_context=400) as llm:
        expected, _ = ask(llm)
        wait_for(lambda: all(len(files_of(home)) == PAGES for home in homes[:2]))
        for seed in range(1, 4):
            ask(llm, random_tokens(380, seed))
        text, timings = ask(llm)
    assert (text, timings.cache_disk_n) == (expected, PAGES * PAGE_SIZE)


@buckets()
@pytest.mark.parametrize(
    ("family", "settings"),
    [("flash", {"kv_dtype": "int8"}), ("glm", {"dtype": "bfloat16"}), ("glm-5", {"dtype": "bfloat16"})],
)
def test_real_stages_give_the_same_bits_and_the_same_drafts(checkpoint, homes, family, settings):
    def run():
        with engine_on(checkpoint(family)[1], homes[:2], **settings) as llm:
            text, timings = ask(llm, speculation=Speculation.mtp(fixed_window=True, window=3))
        return text, timings.draft_n, timings.draft_n_accepted, timings.cache_disk_n

    *cold, _ = run()
    assert run() == (*cold, PAGES * PAGE_SIZE)


@buckets()
def test_weights_that_have_changed_find_nothing(homes, tmp_path):
    once(tiny.save(tiny.oracle("llama"), tmp_path / "model"), homes[:1])
    assert once(tiny.save(tiny.oracle("llama", seed=1), tmp_path / "model"), homes[:1])[1] == 0


@buckets()
def test_a_draft_models_pages_go_with_them(model, homes, tmp_path, monkeypatch):
    drafter = tiny.save(tiny.oracle("llama", seed=1), tmp_path / "drafter")
    speculation = Speculation.draft(draft_model=str(drafter), fixed_window=True, window=3)
    windows = []

    def run_draft(draft_model, window, own=DraftModel.run):
        windows.append(window)
        return own(draft_model, window)

    def first_position_read():
        with engine_on(model, homes[:1], speculation=speculation) as llm:
            windows.clear()
            finish(llm.complete(PROMPT, Sampling(temperature=0, max_tokens=12, ignore_eos=True)))
        return windows[0].segments[0].positions[0]

    monkeypatch.setattr(DraftModel, "run", run_draft)
    assert [first_position_read(), first_position_read()] == [0, PAGES * PAGE_SIZE]


def test_after_every_host_is_killed_the_prompt_does_not_cross_the_link_again(model, homes):
    address = f"127.0.0.1:{free_port()}"
    fields = {"prompt": PROMPT, "max_tokens": 10, "temperature": 0, "logprobs": 2, "speculation": "off"}

    def run():
        with (
            Process("--model", model, "--cache-dir", homes[1], "--listen", address),
            Process("--model", model, "--cache-dir", homes[0], "--peers", address, "--port", 0) as first,
        ):
            url = first.url()
            before = metric(url, 'farstage_link_bytes_total{link="0')
            reply = httpx.post(f"{url}/v1/completions", json=fields, timeout=100).json()
            sent = metric(url, 'farstage_link_bytes_total{link="0') - before
            wait_for(lambda: all(len(files_of(home)) == PAGES for home in homes[:2]))
            wait_for(lambda: len({path.stat().st_size for path in files_of(homes[1])}) == 1)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"], sent

    cold, _, cold_bytes = run()
    warm, cached, warm_bytes = run()
    assert (warm, cached) == (cold, PAGES * PAGE_SIZE)
    assert warm_bytes < cold_bytes / 10
