"""What the page shows of the server, at /page/pipeline."""

from typing import TYPE_CHECKING

from engine.api.json_response import Json
from engine.config.settings import HostSettings
from models.kernels.build_lock import is_building

if TYPE_CHECKING:
    from engine.core.service import Service

STARTING = "the server is starting"
BUILDING = "the server is building kernels, once for this machine"


def starting_trouble(settings: HostSettings) -> str:
    return BUILDING if is_building(settings.cache_dir.expanduser()) else STARTING


def starting_state(settings: HostSettings, model: str) -> Json:
    """Before there is an engine to ask."""
    return {
        "model": model,
        "trouble": starting_trouble(settings),
        "progress": [],
        "speculation": None,
        "stages": [],
        "tokens": 0,
        "windows_in_flight": 0,
        "requests": 0,
    }


def serving_state(service: "Service", model: str) -> Json:
    snapshot = service.snapshot()
    trouble = service.trouble
    # A card's kernels and the draft trees are built while the model loads.
    if trouble and not snapshot.scheduler and is_building(service.settings.cache_dir.expanduser()):
        trouble = BUILDING
    onward_ms = {index: 1000 * hop.round_trip for index, hop in enumerate(snapshot.hops)}
    stages = [
        {
            "layers": [stage.layers[0], stage.layers[-1]],
            "platform": stage.platform.upper(),
            "address": stage.address,
            "onward_ms": onward_ms.get(index),
        }
        for index, stage in enumerate(snapshot.stages)
    ]
    return {
        "model": model,
        "trouble": trouble,
        "progress": [task._asdict() for task in snapshot.progress],
        "speculation": service.policy.strategy,
        "stages": stages,
        "tokens": snapshot.stats.tokens,
        "windows_in_flight": snapshot.scheduler.windows_in_flight if snapshot.scheduler else 0,
        "requests": snapshot.open_requests,
    }
