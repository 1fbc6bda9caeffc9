"""Reads nvdisasm's listing, with the scheduling bits of each instruction.

A warp has six counters for work in flight. An instruction names the one that its result is counted on, and those that
it waits for. Bits 46 to 48 of its second word are the first, and bits 52 to 57 the second.
"""

import re
import subprocess
from typing import NamedTuple

from models.kernels.cuda import library

INSTRUCTION = re.compile(r"(?:(\.L_x_\d+):\s+)?/\*[0-9a-f]{4,}\*/\s+(.*?);\s*/\* 0x\w+ \*/\s+/\* (0x\w+) \*/")


class Instruction(NamedTuple):
    text: str
    counter: int
    awaited: frozenset
    successors: tuple


def kernels_of(cubin):
    listing = subprocess.check_output([library.find_nvcc().with_name("nvdisasm"), "-c", "-hex", cubin], text=True)
    sections = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)[1:]
    return {name: _instructions(text) for name, text in zip(sections[::2], sections[1::2], strict=True)}


def _instructions(text):
    found = INSTRUCTION.findall(text)
    labels = {label: index for index, (label, _, _) in enumerate(found) if label}
    instructions = []
    for index, (_, words, control) in enumerate(found):
        bits = int(control, 16)
        awaited = {counter for counter in range(6) if bits >> 52 + counter & 1}
        awaited |= set(map(int, re.findall(r"DEPBAR\.LE SB(\d)", words)))
        # A warp that has not diverged never takes a BRA.DIV.
        targets = re.findall(r"BRA(?!\.DIV).*`\((\.L_x_\d+)\)", words)
        ends = re.match(r"BRA `|EXIT|RET", words) or index + 1 == len(found)
        successors = [labels[target] for target in targets if target in labels] + ([] if ends else [index + 1])
        instructions.append(Instruction(words, bits >> 46 & 7, frozenset(awaited), tuple(successors)))
    return instructions


def _reached(code, start, stops=lambda instruction: False):
    seen, open_ends = set(), list(code[start].successors)
    while open_ends:
        if (index := open_ends.pop()) not in seen:
            seen.add(index)
            open_ends += () if stops(code[index]) else code[index].successors
    return seen


def weight_loads(code):
    """In a loop that multiplies: each load that bypasses L1, or the end of a group of asynchronous copies."""
    loads = (index for index, each in enumerate(code) if re.search(r"LDGDEPBAR|LDG\.\S*CONSTANT", each.text))
    reached = {index: _reached(code, index) for index in loads}
    return [index for index, after in reached.items() if index in after and any("HMMA" in code[n].text for n in after)]


def stalls(code):
    """The instructions that wait for a chunk's weights between their loads and the next `mma`."""
    return {
        code[index].text
        for load in weight_loads(code)
        for index in _reached(code, load, stops=lambda each: "HMMA" in each.text)
        if code[load].counter in code[index].awaited
    }
