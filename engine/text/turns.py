"""The tokens that end a reply: those that a checkpoint lists, and those that end a turn though it does not."""

import re

from engine.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError

END_OF_TURN = (
    "<|eot_id|>",  # Llama 3.
    "<|eom_id|>",  # Llama 3, after a call.
    "<|im_end|>",  # ChatML.
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<|user|>",  # GLM ends its turn by opening the next.
    "<|observation|>",  # GLM, after a call.
    "[e~[",  # MiniMax.
)


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, eos_token: str | None) -> frozenset[int]:
    """`eos_token` is the text of the one that the tokenizer's own config names."""
    listed = _listed(checkpoint, "generation_config.json") or _listed(checkpoint, "config.json")
    named = tokenizer.token_id(eos_token) if eos_token else None
    return frozenset([*listed, *([] if named is None else [named]), *_ends_of_turn(tokenizer)])


def _listed(checkpoint: Checkpoint, file: str) -> list[int]:
    """Converters write an id as 2, 2.0 or "2", and no id as null or -1."""
    given = checkpoint.json(file).get("eos_token_id")
    entries = [str(entry) for entry in (given if isinstance(given, list) else [given]) if entry is not None]
    for entry in entries:
        if not re.fullmatch(r"\s*-?[0-9]+(\.0*)?\s*", entry):
            raise ModelError(f"{checkpoint.origin(file)}: eos_token_id: {entry[:40]!r} is not a token id")
    tokens = [int(entry.partition(".")[0]) for entry in entries]
    return [token for token in tokens if token >= 0]


def _ends_of_turn(tokenizer: Tokenizer) -> list[int]:
    """Only a control token counts, since an ordinary one may have the same text."""
    tokens = map(tokenizer.token_id, END_OF_TURN)
    return [token for token in tokens if token is not None and tokenizer.is_special(token)]
