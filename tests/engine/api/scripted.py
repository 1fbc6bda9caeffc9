"""A model that recites scripts. Each is cut into tokens that no other has, and each token leads to the next.

After the prompt all scripts are equally likely, and a `logit_bias` picks one.
"""

import random

import torch

from tests import tiny

TAGS = ["<mm:think>", "</mm:think>", "]<]minimax[>["]
TAGS += ["<think>", "</think>", "<tool_call>", "</tool_call>", "<minimax:tool_call>", "<|assistant|>"]
FIRST = tiny.EOS + 1 + len(TAGS)


def write(folder, scripts):
    """Returns the `logit_bias` that picks each."""
    pieces, successors, starts, choose = [], {}, {}, random.Random(0)
    for script in scripts:
        rest, own = script.encode(), []
        while rest:
            sizes = range(choose.randint(3, 9), len(rest) + 1)
            size = next((n for n in sizes if rest[-n:] not in [*pieces, *own, *map(str.encode, TAGS)]), None)
            if size is None:  # What is left joins the token after it.
                own[:1], rest = [rest + b"".join(own[:1])], b""
            else:
                own, rest = [rest[-size:], *own], rest[:-size]
        starts[script] = start = FIRST + len(pieces)
        successors |= {token: token + 1 for token in range(start, start + len(own) - 1)}
        pieces += own
    assert len(set(pieces)) == len(pieces) and min(map(len, pieces)) > 1
    size = FIRST + len(pieces)
    size += size % 2  # It is the hidden size too, which two heads share.
    model = tiny.successor_model(successors, vocab=size, num_hidden_layers=1, max_position_embeddings=2048)
    with torch.no_grad():
        for last in ord("\n"), *range(tiny.EOS + 1, FIRST):
            model.lm_head.weight[:, last] = 0
            model.lm_head.weight[list(starts.values()), last] = 2
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder, TAGS, pieces)
    return {script: {start: 20} for script, start in starts.items()}
