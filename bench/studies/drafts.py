"""What a draft model can give: the best tree of each size, from its recorded distributions, and what we get of that."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.simulator.recording import Recording, record
from bench.simulator.replay import replay
from bench.simulator.scripts import Place, Recorded, Replay
from bench.simulator.simulator import Hosts
from engine.chat.prompts.corpus import read_corpus
from engine.chat.prompts.template import ChatTemplate
from engine.cli import flags
from engine.config.settings import Settings
from engine.config.speculation import Speculation
from engine.errors import SettingsError
from engine.tokenizer import Tokenizer
from engine.training.prompts import built_in
from engine.window import CPU_DECODE_ROWS
from models.checkpoint.checkpoint import Checkpoint
from transport.emulator import Link

SIZES = 1, 2, 4, 8, 16, 32, 63
STAGES = 2


def main() -> None:
    parser = flags.Parser("bench.drafts", __doc__)
    flags.add_model_flags(parser)
    add = parser.add_argument
    add("--draft-model", required=True, metavar="MODEL")
    flags.add_fields(parser, "weights", "quantize")
    add("--corpus", type=Path, metavar="FILE", help="default: the prompts that heads are trained on")
    add("--prompts", type=int, default=12, metavar="N", help="the first so many (default: 12)")
    add("--max-tokens", type=int, default=160, metavar="N", help="default: 160")
    add("--temperature", type=float, default=0.8, help="default: 0.8")
    add("--rtt-ms", type=flags.list_of(float), default=(0, 25, 100, 200), metavar="MS,…", help="default: 0,25,100,200")
    given = vars(parser.parse_args())
    with flags.command():
        if not (0 < given["prompts"] <= CPU_DECODE_ROWS and given["max_tokens"] > 1 and given["temperature"] >= 0):
            raise SettingsError(
                f"give 1 to {CPU_DECODE_ROWS} --prompts, 2 or more --max-tokens, and no negative number"
            )
        for line in report(recording_for(flags.read_settings(given), given), given["rtt_ms"]):
            print(line, flush=True)


def recording_for(settings: Settings, given: dict[str, Any]) -> Recording:
    model = Checkpoint(settings.model, settings.cache_dir.expanduser(), settings.revision)
    tokenizer = Tokenizer(model)
    template = ChatTemplate(model)
    corpus = read_corpus(given["corpus"]) if "corpus" in given else built_in(given["prompts"])
    prompts = [tokenizer.encode(template.render(messages, {}), False) for messages in corpus[: given["prompts"]]]
    stop_token = tokenizer.token_id(template.special_tokens.get("eos_token", ""))
    return record(settings, prompts, given["max_tokens"], given["temperature"], stop_token)


def report(recording: Recording, rtts_ms: Sequence[float]) -> Iterator[str]:
    """A cycle of the best tree is its trip alone, as if drafting were free, with one window in flight."""
    best = {size: tokens_per_tree(recording, size) for size in SIZES}
    yield f"Recorded: {sum(len(turn.reply) for turn in recording.turns):,} tokens.\n"
    yield f"| Drafts in the tree | {' | '.join(map(str, best))} |\n{'|---' * (1 + len(best))}|"
    yield f"| Tokens a trip | {' | '.join(f'{tokens:.2f}' for tokens in best.values())} |\n"

    yield "Simulated, with this machine's costs for two stages and the draft model that share its cores.\n"
    yield "| RTT, ms | Best size | Over plain, if drafting were free | `draft` over plain | Tokens a trip |"
    yield "|---" * 5 + "|"
    costs = recording.target_costs
    for rtt_ms in rtts_ms:
        link = rtt_ms / 1000
        gains = {
            size: tokens * (costs.compute(1, 0) + link) / (costs.compute(1 + size, 0) + link)
            for size, tokens in best.items()
        }
        size = max(gains, key=gains.__getitem__)
        hosts = hosts_of(recording, rtt_ms)
        plain, ours = (
            replay(hosts, recording.turns, Speculation(strategy=strategy), crowd=1, one_tenant=False)
            for strategy in ("off", "draft")
        )
        yield f"| {rtt_ms:g} | {size} | {gains[size]:.2f} | {ours.speed / plain.speed:.2f} | {ours.per_trip:.2f} |"


def hosts_of(recording: Recording, rtt_ms: float) -> Hosts:
    return Hosts(
        stages=[lambda window: recording.target_costs.compute(window.rows, window.context) / STAGES] * STAGES,
        link=Link(rtt_ms),
        row_bytes=0,
        shared=True,
        drafter=lambda window: recording.draft_costs.compute(window.rows, window.context),
        stand_in=Recorded(recording.distributions),
    )


def tokens_per_tree(recording: Recording, size: int) -> float:
    """If each trip took the `size` likeliest paths by the draft model's confidence."""
    script = Replay([[*prompt, *reply] for prompt, reply in recording.turns])
    drafter = Recorded(recording.distributions)
    tokens = 0
    trips = 0
    for text, (prompt, reply) in enumerate(recording.turns):
        length = len(prompt) + 1
        end = len(prompt) + len(reply)
        tokens += end - length
        while length < end:
            length += 1 + _accepted(script, drafter, Place(text, length), size)
            trips += 1
    return tokens / trips


def _accepted(script: Replay, drafter: Recorded, root: Place, size: int) -> int:
    frontier = [(-1.0, root)]  # Each place after minus the confidence in its path.
    accepted = -1
    for _ in range(1 + size):
        minus_confidence, place = heapq.heappop(frontier)
        accepted += place.is_right
        for token, confidence in zip(*drafter.distribution(script, place, depth=0), strict=True):
            heapq.heappush(frontier, (minus_confidence * confidence, script.step(place, token)))
    return accepted
