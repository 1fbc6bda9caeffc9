"""Every import, command, metric and route of release 0.2.0 (commit 7524062) is still there. More may be."""

import pytest

import engine
from engine.cli.command import COMMANDS
from tests.compatibility import recipes
from tests.helpers import served
from tests.workers import fake_stages, worker_here


@pytest.fixture(scope="module")
def url(recipe_model, cache_dir):
    with (
        fake_stages(),
        worker_here(recipe_model, cache_dir) as address,
        served(recipe_model, cache_dir, {"served_model_name": "tiny"}, peers=[address]) as url,
    ):
        yield url


def test_imports(stored):
    for name in stored("names")["imports"]:
        assert name in engine.__all__
        assert getattr(engine, name).__name__ == name


def test_subcommands(stored):
    modules = {name: module for name, (module, _) in COMMANDS.items()}
    assert modules.items() >= stored("names")["subcommands"].items()


def test_routes_answer_with_the_same_status_and_fields(stored, url):
    answers = recipes.answers_of(url)
    lost = {request: set(facts) - set(answers[request]) for request, facts in stored("routes").items()}
    assert {request: facts for request, facts in lost.items() if facts} == {}


def test_metrics_keep_their_types_and_labels(stored, url):
    recipes.answers_of(url)  # A series with labels appears once it has counted something.
    assert set(stored("names")["metrics"]) - set(recipes.metrics_of(url)) == set()
