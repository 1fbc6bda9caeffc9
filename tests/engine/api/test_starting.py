"""The endpoint answers, and says why it cannot serve, before there is an engine."""

import signal
import subprocess
import sys

import httpx

from engine.progress import Bars
from models.kernels.build_lock import FOLDER, build_lock, is_building
from tests.helpers import PATIENCE, ROOT, Process, free_port, health, wait_for

# It answers a question about its macros, and then compiles for as long as it has a parent.
ENDLESS_COMPILER = """#!/bin/sh
case "$*" in *-dM*) exit 0 ;; esac
while kill -0 $PPID; do sleep 0.1; done
"""


def test_it_does_not_wait_for_jax_to_be_imported():
    script = "import sys, engine.api.http_server, engine.api.starting; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_a_server_that_is_building_kernels_says_so_and_can_be_stopped(alphabet_model, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(ENDLESS_COMPILER)
    compiler.chmod(0o700)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = "--model", alphabet_model, "--cache-dir", tmp_path, "--port", port, "--api-key=key"
    with (
        Process(*flags, environment={"CXX": str(compiler)}) as server,
        httpx.Client(base_url=url, headers={"x-api-key": "key"}, timeout=PATIENCE) as client,
    ):
        server.says("building")
        assert wait_for(lambda: health(url)).status_code == 503
        for refusal in client.get("/health"), client.post("/v1/chat/completions"), client.post("/v1/messages"):
            assert refusal.status_code == 503
            assert "building kernels" in refusal.json()["error"]["message"]
        assert "building kernels" in client.get("/page/pipeline").json()["trouble"]
        assert client.get("/page/pipeline", headers={"x-api-key": "other"}).status_code == 401
        server.popen.send_signal(signal.SIGTERM)
        assert server.ended() == 130
        assert "Traceback" not in "".join(server.log)


def test_a_lock_that_a_dead_build_left_is_no_build(tmp_path):
    library = tmp_path / FOLDER / "kernels.so"
    assert not is_building(tmp_path)
    library.parent.mkdir()
    with build_lock(library):
        assert is_building(tmp_path)
    library.with_suffix(".lock").touch()
    assert not is_building(tmp_path)


def test_progress_is_each_stages_latest_until_it_is_done():
    bars = Bars()
    bars.of("stage 1")("downloading", 1, 4)
    bars.of("stage 0")("loading", 1, 2)
    bars.of("stage 1")("loading", 3, 4)
    assert bars.unfinished() == [("stage 0", "loading", 1, 2), ("stage 1", "loading", 3, 4)]
    bars.of("stage 0")("loading", 2, 2)
    assert [task.who for task in bars.unfinished()] == ["stage 1"]
    bars.close()
    assert bars.unfinished() == []
