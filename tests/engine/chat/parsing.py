from engine.chat.dialects import dialect_of
from engine.chat.parser import ReplyParser
from engine.chat.tools import read_tools
from engine.text.generation import Piece, joined
from tests.engine.chat.formats import ALL_TEMPLATES


def parser_of(family, tools, thinking):
    return ReplyParser(thinking, dialect_of(ALL_TEMPLATES[family]), read_tools(tools))


def parts_of(parser, chunks, end="whole"):
    batches = [*(parser.add(chunk) for chunk in chunks), parser.add("", end)]
    return [tuple(part) for part in joined([Piece("", [], parts=parts) for parts in batches]).parts]
