"""What `farstage status` shows, at /status. It holds no word of any prompt."""

from engine.api.json_response import Json
from engine.api.page.state import serving_state
from engine.core.bottleneck import bottleneck
from engine.core.service import Service
from engine.core.snapshot import SchedulerSnapshot
from engine.scheduler.stats import Stats
from models.limits import PAGE_SIZE


def status(service: Service, model: str) -> Json:
    state = serving_state(service, model)
    snapshot = service.snapshot()
    scheduler = snapshot.scheduler
    seconds = snapshot.stats.stage_seconds
    links = [
        {
            "from": stage,
            "to": (stage + 1) % len(snapshot.hops),
            "round_trip_ms": 1000 * hop.round_trip,
            "mbps": hop.mbps,
            "sent_bytes": hop.sent_bytes,
        }
        for stage, hop in enumerate(snapshot.hops)
    ]
    return state | {
        "stages": [stage | {"seconds": seconds.get(number, 0.0)} for number, stage in enumerate(state["stages"])],
        "links": links,
        "cache": _cache(scheduler, snapshot.stats) if scheduler else None,
        "running": [request._asdict() for request in scheduler.running] if scheduler else [],
        "waiting": scheduler.requests_waiting if scheduler else 0,
        "limit": bottleneck(snapshot, service.settings, service.policy.strategy),
    }


def _cache(scheduler: SchedulerSnapshot, stats: Stats) -> Json:
    return {
        "tokens": scheduler.pages * PAGE_SIZE,
        "used": scheduler.pages_used * PAGE_SIZE,
        "cached": scheduler.pages_cached * PAGE_SIZE,
        "on_disk": scheduler.keeps_pages,
        "prompt_tokens": stats.prompt_tokens,
        "hit_tokens": stats.cached_tokens,
        "disk_tokens": stats.disk_tokens,
    }
