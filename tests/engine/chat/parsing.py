import json

import pytest

from engine.chat.dialects import dialect_of
from engine.chat.parsers.parser import ReplyParser
from engine.chat.tools import read_tools
from engine.text.generation import Piece, joined
from tests.engine.chat.formats import ALL_TEMPLATES


def parser_of(family, tools, thinking):
    return ReplyParser(thinking, dialect_of(ALL_TEMPLATES[family]), read_tools(tools))


def parts_of(parser, chunks, end="whole"):
    batches = [*(parser.add(chunk) for chunk in chunks), parser.add("", end)]
    return [tuple(part) for part in joined([Piece("", [], parts=parts) for parts in batches]).parts]


def calls_of(parts):
    def once_each(pairs):
        assert len(dict(pairs)) == len(pairs), "no key comes twice"
        return dict(pairs)

    names = [text for kind, text in parts if kind == "call"]
    texts = [text for kind, text in parts if kind == "arguments"]
    arguments = [json.loads(text, parse_constant=pytest.fail, object_pairs_hook=once_each) for text in texts]
    return list(zip(names, arguments, strict=True))


def cut_at_random(text, choose):
    cuts = sorted(choose.choices(range(len(text)), k=choose.choice([2, len(text) // 4, 3 * len(text)])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
