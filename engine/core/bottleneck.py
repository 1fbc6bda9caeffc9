"""Names what has taken most of the recent requests' time, and the flag that would help."""

import dataclasses

from engine.config.settings import Settings
from engine.core.snapshot import SchedulerSnapshot, Snapshot
from engine.scheduler.time_spent import TimeSpent

UNEVEN = 1.5  # A stage that computes this many times as long as the stages' mean is the one to relieve.


def bottleneck(snapshot: Snapshot, settings: Settings, strategy: str) -> str:
    """A sentence. Empty if the server is not serving."""
    scheduler = snapshot.scheduler
    if not scheduler or snapshot.trouble:
        return ""
    seconds = {
        field.name: sum(getattr(each, field.name) for each in scheduler.spent)
        for field in dataclasses.fields(TimeSpent)
    }
    if not any(seconds.values()):
        return "nothing yet, since no request has run"
    cause = max(seconds, key=seconds.__getitem__)
    what, cure = {
        "queue": ("waiting to start", _for_queue(scheduler, settings)),
        "disk": ("loading KV from disk", "put --cache-dir on a faster disk, or raise --kv-cache-gib"),
        "prompt_link": ("sending prompts over the link", _for_bytes(scheduler, settings)),
        "prompt_compute": ("computing prompts", _for_compute(snapshot, settings)),
        "reply_link": ("round trips", _for_trips(strategy)),
        "reply_compute": ("computing replies", _for_compute(snapshot, settings)),
    }[cause]
    return f"{seconds[cause] / sum(seconds.values()):.0%} of the recent requests' time went to {what}; {cure}"


def _for_queue(scheduler: SchedulerSnapshot, settings: Settings) -> str:
    if scheduler.most_running >= scheduler.lanes < settings.max_batch:
        return f"the recurrent states have room for {scheduler.lanes} requests; add memory, or lower --kv-cache-gib"
    if scheduler.most_running >= settings.max_batch:
        return f"raise --max-batch from {settings.max_batch}"
    return "raise --kv-cache-gib" + (", or give --kv-dtype int8" if settings.kv_dtype != "int8" else "")


def _for_bytes(scheduler: SchedulerSnapshot, settings: Settings) -> str:
    if settings.wire_dtype != "compact":
        return "--wire-dtype compact sends under half the bytes"
    if not scheduler.keeps_pages:
        return "leave out --kv-disk-gib 0 on every host, so that no prompt crosses twice"
    return "only a faster uplink would help; make the host that has the best one stage 0"


def _for_trips(strategy: str) -> str:
    if strategy == "off":
        return "--speculation auto would commit several tokens a trip"
    if strategy == "ngram":
        return "a --draft-head or a --draft-model would also guess new prose"
    return "only nearer hosts, or fewer stages, would help"


def _for_compute(snapshot: Snapshot, settings: Settings) -> str:
    by_stage = [snapshot.stats.stage_seconds.get(stage, 0.0) for stage in range(len(snapshot.stages))]
    if len(by_stage) > 1 and max(by_stage) * len(by_stage) > UNEVEN * sum(by_stage):
        return f"stage {by_stage.index(max(by_stage))} is the slowest, so give it fewer layers with --split"
    return (
        "smaller weights are faster: --quantize int4, or a smaller GGUF"
        if settings.quantize != "int4"
        else "only faster hosts would help"
    )
