"""What drafts cost a model with recurrent layers, at its released dimensions, with four layers of random Q4_K_M.

Each window has nine rows. A prompt's samples its last, and the others sample all. The windows take turns, with new
tokens each time, and a ratio is the median of the rounds'.
"""

import random
import statistics
from collections.abc import Sequence

from bench.fixtures import random_gguf, released
from bench.studies.shapes import PERIOD, random_model
from engine.cli import flags
from engine.config.settings import HostSettings
from engine.scheduler.kv.states import MAX_REPLAY
from engine.scheduler.kv.tapes import draft_entries
from engine.scheduler.tree import Node
from engine.stage.assignment import Assignment
from engine.stage.caches import bytes_per_line
from engine.stage.host import Host
from engine.window import NO_RECORD, NO_ROW, LaneSettings, Segment, TapeEntry, Window, home_slot, pages_for
from models.limits import PAGE_SIZE
from models.sharding import Shard

CONTEXT = 1024
DRAFTS = 8
TABLE = range(pages_for(CONTEXT + DRAFTS + 1))
CHAIN = range(DRAFTS)  # Each draft's parent, among the rows.
TREE = 0, 0, 0, 1, 1, 2, 4, 4


def main() -> None:
    parser = flags.Parser("bench.recurrent", __doc__)
    add = parser.add_argument
    add("--shape", choices=released.RECURRENT, required=True)
    add("--folder", type=flags.path, required=True, metavar="DIR", help="for a GGUF of up to 18 GB")
    add("--repeats", type=flags.positive, default=40, metavar="N", help="default: 40")
    given = vars(parser.parse_args())
    with flags.command():
        model = random_model(given["folder"], given["shape"], PERIOD)
        host = Host(HostSettings(model=str(model), device="cpu"), None)
        assignment = Assignment(range(PERIOD), "bfloat16", len(TABLE) + 1, 1, len(TABLE) * PAGE_SIZE, states=2)
        stage = host.load(assignment, lambda *_: None)
        choose = random.Random(0)

        def tokens(count: int) -> list[int]:
            return choose.choices(range(random_gguf.SMALL_VOCABULARY), k=count)

        for start in range(0, CONTEXT, assignment.rows):
            stage.run(_prompt(tokens(assignment.rows), start), None)
        windows = {
            "A prompt": lambda own: _prompt(own, CONTEXT),
            "A chain of 8 drafts": lambda own: _drafts(own, CHAIN, folded=0),
            "The same, and 8 folds": lambda own: _drafts(own, CHAIN, folded=DRAFTS),
            "A tree of 8, and 8 folds": lambda own: _drafts(own, TREE, folded=DRAFTS),
            f"A chain, and {MAX_REPLAY} folds": lambda own: _drafts(own, CHAIN, folded=MAX_REPLAY),
        }
        rounds = [
            {name: stage.time_step(make(tokens(1 + DRAFTS)), None) for name, make in windows.items()}
            for _ in range(1 + given["repeats"])
        ][1:]
        print("| Window | ms | Over a prompt's |\n|---|---|---|")
        for name in windows:
            ratio = statistics.median(each[name] / each["A prompt"] for each in rounds)
            print(f"| {name} | {1000 * statistics.median(each[name] for each in rounds):.1f} | {ratio:.2f} |")
        caches = host.checkpoint.config.caches(range(PERIOD), Shard())
        state, record = (bytes_per_line(caches, stage.kernels, kind) for kind in ("state", "record"))
        print(f"\nIn these layers a state has {state / 1e6:.1f} MB, and a record {record / 1e6:.2f} MB.")


def _prompt(tokens: Sequence[int], start: int) -> Window:
    return Window(0, [Segment.chain(0, tokens, start, TABLE, sampled=1, pages=TABLE, settings=LaneSettings())])


def _drafts(tokens: Sequence[int], parents: Sequence[int], folded: int) -> Window:
    """The root's row and its drafts, after so many drafts that the last window had accepted."""
    nodes = [Node(tokens[0], CONTEXT, None, None, slot=home_slot(TABLE, CONTEXT))]
    for row, (token, parent) in enumerate(zip(tokens[1:], parents, strict=True), 1):
        above = nodes[parent]
        is_home = not above.scratch_depth and not above.children
        slot = home_slot(TABLE, above.position + 1) if is_home else len(TABLE) * PAGE_SIZE + row
        above.children[row] = Node(token, above.position + 1, above, None, slot=slot, scratch_depth=not is_home)
        nodes.append(above.children[row])
    tape = [TapeEntry(NO_ROW, record % DRAFTS, 0, 0) for record in range(folded)]
    tape.append(TapeEntry(0, NO_RECORD, 0, 0))
    tape += draft_entries(nodes[1:], 1, {node: record for record, node in enumerate(nodes[1:])}, state=0)
    positions = [node.position for node in nodes]
    slots = [node.slot or 0 for node in nodes]
    return Window(0, [Segment(0, tokens, positions, [-1, *parents], slots, sampled=len(nodes), tape=tape)])
