import pytest

from engine.cluster.peers import Peers
from engine.config.settings import Settings

LATE = 60.0


def peers_of(spares="", **failures):
    peers = Peers(["a:1", "b:1"], Settings(peers=["a:1", "b:1"], spares=[f"{name}:1" for name in spares]))
    peers.adopt(peers.addresses)
    peers.failures.update({f"{name}:1": count for name, count in failures.items()})
    return peers


@pytest.mark.parametrize(
    ("spares", "failures", "present", "waited", "best"),
    [
        ("x", {}, "abx", LATE, "ab"),
        ("x", {}, "bx", LATE, "xb"),
        ("", {}, "b", 1, None),
        ("", {}, "b", LATE, "b"),
        ("x", {"a": 1}, "abx", LATE, "xb"),
        ("", {"a": 2}, "ab", LATE, "ab"),  # A failed load or two must not shorten the pipeline for good.
        ("", {"a": 3}, "ab", LATE, "b"),
        ("", {"a": 3}, "ab", 1, "ab"),
        ("xyz", {"x": 1, "y": 1}, "bxyz", LATE, "zb"),  # Two bad spares do not hide a good one.
        ("xy", {"x": 2, "y": 1}, "bxy", LATE, "yb"),
    ],
)
def test_the_least_doubtful_lineup_comes_first(spares, failures, present, waited, best):
    topologies = peers_of(spares, **failures).topologies([f"{name}:1" for name in present], waited)
    assert next(("".join(address[0] for address in topology) for topology in topologies), None) == best


def test_a_spare_that_may_not_fit_does_not_stop_the_pipeline_from_shrinking():
    assert peers_of("x").topologies(["b:1", "x:1"], LATE) == [("x:1", "b:1"), ("b:1",)]
    assert peers_of("xy").topologies(["x:1", "y:1"], LATE) == [("x:1", "y:1"), ("x:1",), ("y:1",), ()]
    assert peers_of("x").topologies(["b:1", "x:1"], 6) == [("x:1", "b:1")]


def test_spares_are_dialled_only_while_a_worker_is_missing_or_failing():
    peers = peers_of("x", a=1)
    assert (peers.spares(["a:1", "b:1"], 1), peers.spares(["a:1", "b:1"], LATE)) == ([], ["x:1"])
    peers.adopt(["x:1", "b:1"])
    assert (peers.spares(["x:1", "b:1"], LATE), peers.spares(["b:1"], LATE)) == ([], ["a:1"])
