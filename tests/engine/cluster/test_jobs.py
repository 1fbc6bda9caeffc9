"""Stages over several devices and several hosts give the tokens of one device."""

import contextlib
import functools
import signal

import httpx
import jax
import pytest
import torch

from engine.cluster.multihost.placement import Placement, place
from engine.config.settings import JobSettings
from engine.stage.hardware.machine import compile_alike_on_every_host
from tests import tiny, writers
from tests.helpers import Process, free_port, random_tokens

PROMPT = random_tokens(35) * 2
SPECULATION = {"glm": "mtp-ngram", "minimax": "ngram"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, aligned):
    """A family's checkpoint and its greedy tokens. GLM's experts are cut by width, and MiniMax's cannot be."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "glm":
            oracle = tiny.oracle("glm", num_attention_heads=8, moe_intermediate_size=512)
            tiny.add_tensors(tiny.save(oracle, folder), tiny.mtp_tensors(tiny.mtp_oracle(oracle)))
        else:
            folder, values = writers.write_gguf(aligned("minimax"), folder, "minimax", lambda _: "Q4_K")
            oracle = writers.oracle_of(values)
        tokens = oracle.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, eos_token_id=None)
        return folder, tokens[0, len(PROMPT) :].tolist()

    return make


@pytest.fixture
def serving(model, cache_dir):
    return lambda family: ("--model", model(family)[0], "--cache-dir", cache_dir)


STAGE_0 = "--port", 0, "--dtype", "float32", "--max-batch", 1


def assert_serves(server, model, family):
    speculation = {"strategy": SPECULATION[family], "fixed_window": True, "window": 5}
    fields = {"prompt": PROMPT, "max_tokens": 30, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    reply = httpx.post(f"{server.url()}/v1/completions", json=fields | {"speculation": speculation}, timeout=100).json()
    assert reply["choices"][0]["token_ids"] == model(family)[1]
    assert reply["timings"]["draft_n"] > 0
    return reply["timings"]


@contextlib.contextmanager
def job(*arguments, second=()):
    common = *arguments, "--coordinator", f"127.0.0.1:{free_port()}", "--num-hosts", 2
    with Process(*common, *second, "--host-id", 1) as other, Process(*common, "--host-id", 0) as first:
        yield first, other


def slurm(task, port, nodes=2):
    own = {
        "JOB_ID": 7,
        "STEP_NODELIST": "127.0.0.[1,2]",
        "NTASKS": 2,
        "PROCID": task,
        "LOCALID": task // nodes,
        "STEP_NUM_NODES": nodes,
    }
    return {f"SLURM_{name}": str(value) for name, value in own.items()} | {"JAX_COORDINATOR_PORT": str(port)}


@pytest.mark.parametrize("family", SPECULATION)
def test_a_stage_over_four_devices(model, serving, family):
    for cached in (0, 64) if family == "glm" else (0,):
        with Process(*serving(family), *STAGE_0, environment={"JAX_NUM_CPU_DEVICES": "4"}, fresh=True) as server:
            server.says("layers 0-3 on 4 CPU")
            assert assert_serves(server, model, family)["cache_disk_n"] == cached
            server.popen.send_signal(signal.SIGTERM)
            server.ended()


def test_two_slurm_tasks_as_two_stages_of_glm_stop_together(model, serving):
    command, port = (*serving("glm"), *STAGE_0, "--distributed"), free_port()
    with Process(*command, environment=slurm(0, port)) as first, Process(*command, environment=slurm(1, port)) as other:
        first.says("stage 1: layers")
        assert_serves(first, model, "glm")
        first.popen.send_signal(signal.SIGTERM)
        assert other.ended() == 0
        first.ended()
        assert "Traceback" not in "".join(first.log + other.log)


def test_two_hosts_as_two_stages_of_minimax_each_keep_their_compiled_steps(model, serving, tmp_path, cache_dir):
    (tmp_path / "kernels").symlink_to(cache_dir / "kernels")
    with job(*serving("minimax"), *STAGE_0, "--split", "1,3", second=("--cache-dir", tmp_path)) as (first, _):
        assert_serves(first, model, "minimax")
    assert list((tmp_path / "compiled").iterdir())


def test_two_hosts_as_one_stage_of_glm_end_when_one_dies(model, serving):
    with job(*serving("glm"), *STAGE_0, "--hosts-per-stage", 2) as (first, other):
        first.says("layers 0-3 on 2 CPU")
        assert_serves(first, model, "glm")
        other.popen.kill()
        assert first.ended() == 1
        assert "error: host 1: the connection closed" in "".join(first.log)


def test_two_hosts_as_one_worker_of_minimax(model, serving):
    with job(*serving("minimax"), "--listen", "127.0.0.1:0") as (first, _):
        peer = first.says(r"listening on (\S+),")[1]
        for _ in range(2):
            with Process(*serving("minimax"), *STAGE_0, "--peers", peer, "--split", "1,3") as server:
                server.says("stage 1: layers 1-3 on 2 CPU")
                timings = assert_serves(server, model, "minimax")
                server.popen.send_signal(signal.SIGTERM)
                server.ended()
        assert timings["cache_disk_n"] == 64


def test_a_host_that_never_arrives_is_named(serving):
    flags = "--coordinator", f"127.0.0.1:{free_port()}", "--num-hosts", 3, "--host-id", 0, "--stage-timeout", 0.2
    with Process(*serving("glm"), *STAGE_0, *flags) as first:
        assert (first.ended(), first.log) == (
            1,
            ["error: host 1, host 2 did not arrive within 0.2 s (--stage-timeout)\n"],
        )


def test_a_host_with_another_model_is_named(model, serving):
    with job(*serving("glm"), *STAGE_0, second=("--model", model("minimax")[0])) as (first, other):
        assert first.ended() == other.ended() == 1
        assert first.log[-1].startswith("error: host 1: it has another model (minimax_m2")
        assert "it has another model (glm4_moe" in other.log[-1]


@pytest.mark.parametrize(("nodes", "gpus"), [(2, None), (1, [1])])
def test_a_slurm_task_with_a_node_to_itself_gets_all_its_gpus(monkeypatch, nodes, gpus):
    for name, value in (slurm(1, 9000, nodes) | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}).items():
        monkeypatch.setenv(name, value)
    assert place(JobSettings(distributed=True), 1) == Placement("127.0.0.1:9000", 2, 1, gpus)


def test_hosts_of_a_stage_make_one_program_from_different_call_stacks():
    """On JAX 0.12 two programs get two launch ids, and their collectives never meet."""

    def program():
        return jax.jit(lambda x: x + 1).lower(1.0).as_text(debug_info=True)

    def followers_program():
        return program()

    assert program() != followers_program()
    names = "jax_traceback_in_locations_limit", "jax_compilation_cache_include_metadata_in_key"
    before = {name: jax.config.values[name] for name in names}
    try:
        compile_alike_on_every_host()
        assert program() == followers_program()
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
