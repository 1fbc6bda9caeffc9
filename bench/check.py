"""Prove on your own hosts that neither the split nor speculation changes the text. Exits non-zero if one does."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from bench.serving.workloads import WORKLOADS
from engine import RequestError, Sampling, SettingsError, Speculation
from engine.chat.prompts.corpus import Conversation, read_corpus
from engine.cli import flags
from engine.config.settings import DEFAULT_MODEL, HostSettings, Settings, claim_platform
from engine.config.speculation import Strategy
from models.limits import MAX_TOP_LOGPROBS

if TYPE_CHECKING:
    from engine import Engine
    from engine.text.generation import Piece

# A lossy wire may tip a choice that was this close, in logprob, and no other.
WIRE_MARGINS = {"bfloat16": 0.25, "int8": 1.0, "compact": 1.0}
NARROWER_WIRES = {"float32": ("bfloat16", "int8", "compact"), "bfloat16": ("int8", "compact"), "int8": ("compact",)}
Case = tuple[Conversation, Sampling]


class Difference(NamedTuple):
    case: int
    position: int
    tokens: tuple[int, int]  # The expected, and the one found.
    margin: float  # By which the reference preferred its own, in logprob. Infinite past its top twenty.


def main() -> None:
    parser = flags.Parser("bench.check", __doc__)
    flags.add_host_flags(parser)
    add = parser.add_argument_group("what to compare").add_argument
    add("--peers", type=flags.list_of(str), metavar="HOST:PORT,…", help="idle workers (default: local stages)")
    add("--cluster-key", metavar="FILE", help="theirs")
    add("--stages", type=flags.positive, metavar="N", help="local ones (default: 2)")
    add("--split", action="append", type=flags.list_of(int), metavar="N,…", help="repeatable (default: three cuts)")
    add("--no-whole", action="store_true", help="the model does not fit here: take the first split as the reference")
    add("--draft-head", metavar="HEAD", help="check its strategies too")
    add("--draft-model", metavar="MODEL", help="likewise")
    add("--dtype", choices=["auto", "float32", "bfloat16"], help="as for engine.serve")
    add("--residual-dtype", choices=["auto", "float32", "bfloat16", "int8"], help="likewise")
    flags.add_fields(parser, "weights", "quantize")
    add("--corpus", type=flags.path, metavar="FILE", help="your own prompts (default: one of each built-in workload)")
    add("--max-tokens", type=flags.positive, default=48, metavar="N", help="default: 48")
    add("--margin", type=float, default=0.0, help="forgive a tie this close in logprob, as accelerators may flip")
    given = vars(parser.parse_args())
    with flags.command():
        claim_platform(flags.read(HostSettings, given))
        if failures := _check(given):
            sys.exit(f"error: {failures} comparisons found another text")
    print("the text is the same, apart from any near tie shown above")


def _check(given: dict[str, Any]) -> int:
    from engine import Engine

    prompts = read_corpus(given["corpus"]) if "corpus" in given else [each[0] for each in WORKLOADS.values()]
    common = {"max_tokens": given["max_tokens"], "logprobs": MAX_TOP_LOGPROBS}
    greedy = [(prompt, Sampling(temperature=0, **common)) for prompt in prompts]
    cases = [*greedy, (prompts[-1], Sampling(temperature=0.8, seed=1, **common))]
    passed_on = (*HostSettings.model_fields, "dtype", "residual_dtype", "quantize")
    own = {name: given[name] for name in passed_on if name in given}
    own["kv_disk_gib"] = 0  # Or each setup would read the prompts that the one before had computed.
    own["speculation"] = Speculation.auto(
        **{name: given[name] for name in ("draft_head", "draft_model") if name in given}
    )
    # Logprobs do not show the noise, so only a greedy reply's margin tells a near tie.
    cases = greedy if given["margin"] else cases
    expected = list["Piece"]()
    failures = 0
    basis = ""
    for name, setup, guesses in _setups(given):
        with Engine(**own | setup) as llm:
            plain = _replies(llm, cases, Speculation.off())
            if not expected:
                expected = plain
                basis = name
            elif margin := WIRE_MARGINS.get(setup.get("wire_dtype", "")):
                failures += _judge(
                    f"{name} against {basis}", expected[: len(greedy)], plain, max(margin, given["margin"]), llm
                )
            else:
                failures += _judge(f"{name} against {basis}", expected, plain, given["margin"], llm)
            for label, speculation in _speculations() if guesses else ():
                try:
                    replies = _replies(llm, cases, speculation)
                except RequestError as error:
                    print(f"skipped  {label}: {str(error).removeprefix('speculation: ')}")
                else:
                    failures += _judge(f"{label} against off, on {name}", plain, replies, given["margin"], llm)
    return failures


def _setups(given: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Each with its name, and whether the strategies are tried on it."""
    from engine.planner.load import residual_dtype
    from engine.planner.partition import check_split
    from models.checkpoint.checkpoint import Checkpoint

    if "peers" in given and "stages" in given:
        raise SettingsError("--peers and --stages are two ways to get stages; give one")
    count = 1 + len(given["peers"]) if "peers" in given else given.get("stages", 2)
    host = flags.read(HostSettings, given)
    config = Checkpoint(given.get("model", DEFAULT_MODEL), host.cache_dir.expanduser(), host.revision).config
    depth = config.num_hidden_layers
    if not 1 < count <= (most := len(config.cuts()) - 1):
        raise SettingsError(f"the model can be cut into 2 to {most} stages, not {count}")
    stages = {"peers": given["peers"]} if "peers" in given else {"local_stages": count}
    splits = given.get("split") or _cuts(config.cuts(), count)
    if wrong := next((split for split in splits if len(split) != count or sum(split) != depth), None):
        raise SettingsError(f"--split {','.join(map(str, wrong))} must be {count} numbers that add up to {depth}")
    for split in splits:
        check_split(
            config,
            flags.read(Settings, {"model": given.get("model", DEFAULT_MODEL), "local_stages": count, "split": split}),
        )
    if not given.get("no_whole"):
        yield "the whole model", {}, False
    for place, split in enumerate(splits):
        yield f"split {'+'.join(map(str, split))}", stages | {"split": split}, not place
    for wire in NARROWER_WIRES[residual_dtype(config, flags.read(Settings, given | {"split": ()}))]:
        yield f"the {wire} wire", stages | {"split": splits[0], "wire_dtype": wire}, False


def _cuts(possible: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """Even, and then as lopsided as can be, each way. `possible` is as `ModelConfig.cuts` gives it."""
    from engine.planner.search import nearest_split

    depth = possible[-1]
    even = tuple(b - a for a, b in itertools.pairwise(depth * stage // count for stage in range(count + 1)))
    lopsided = (*[1] * (count - 1), depth - count + 1)
    return list(dict.fromkeys(tuple(nearest_split(split, possible)) for split in (even, lopsided, lopsided[::-1])))


def _speculations() -> Iterator[tuple[str, Speculation]]:
    """A fixed window too, since on a fast link the scheduler may choose to send few drafts."""
    for strategy in get_args(Strategy):
        if strategy not in ("auto", "off"):
            yield strategy, Speculation(strategy=strategy)
            yield f"{strategy} with a fixed window", Speculation(strategy=strategy, fixed_window=True, window=7)


def _replies(llm: "Engine", cases: Sequence[Case], speculation: Speculation) -> list["Piece"]:
    from engine.text.generation import joined

    return [joined(list(llm.chat(*case, speculation, cache_salt=repr(speculation)))) for case in cases]


def differences(expected: Sequence["Piece"], found: Sequence["Piece"]) -> Iterator[Difference]:
    """The first in each reply."""
    for case, (right, ours) in enumerate(zip(expected, found, strict=False)):
        for position, (entry, token) in enumerate(zip(right.logprobs, ours.token_ids, strict=False)):
            if entry.token_id != token:
                margin = abs(entry.logprob - dict(entry.top).get(token, -float("inf")))
                yield Difference(case, position, (entry.token_id, token), margin)
                break


def _judge(name: str, expected: Sequence["Piece"], found: Sequence["Piece"], margin: float, llm: "Engine") -> bool:
    """Prints the verdict, and says whether it is a failure."""
    faults = list(differences(expected, found))
    drafts = sum(r.timings.draft_n for r in found if r.timings)
    failed = any(fault.margin >= margin for fault in faults)
    counts = f"{sum(len(reply.token_ids) for reply in expected)} tokens"
    if drafts:
        counts += f", {drafts} drafts"
    print(f"{'DIFFERS' if failed else 'near tie' if faults else 'same':<9}{name} ({counts})", flush=True)
    for case, position, tokens, by in faults:
        right, ours = (f"{token} {llm.decode([token])!r}" for token in tokens)
        print(f"{'':9}reply {case + 1}, token {position + 1}: {ours}, not {right}; the margin was {by:.4f}")
    return failed


if __name__ == "__main__":
    main()
