"""Tokens that end a turn, whether or not a checkpoint lists them among its end tokens."""

from engine.text.tokenizer import Tokenizer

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


def ends_of_turn(tokenizer: Tokenizer) -> list[int]:
    """Only a control token counts, since an ordinary one may have the same text."""
    tokens = map(tokenizer.token_id, END_OF_TURN)
    return [token for token in tokens if token is not None and tokenizer.is_special(token)]
