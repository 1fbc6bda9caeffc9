import pytest

from transport import pings


@pytest.mark.parametrize("mbps", [1, 20, 500])
@pytest.mark.parametrize("stalled", [None, 0, 1, 2])
@pytest.mark.parametrize("inward", [False, True])
def test_a_links_rate_is_found_in_spite_of_a_stall(monkeypatch, mbps, stalled, inward):
    def timed(stream, sent, timeout):
        sizes.append(sent.answer_bytes if inward else len(sent.filler))
        return 0.025 + 8 * sizes[-1] / (mbps * 1e6) + 0.2 * (len(sizes) - 1 == stalled)

    sizes = []
    monkeypatch.setattr(pings, "_timed", timed)
    assert pings.measure_mbps(None, 0.025, 10, inward) == pytest.approx(mbps)
    assert 8 * sum(sizes) / (mbps * 1e6) < 1.2
