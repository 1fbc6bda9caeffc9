"""The tokenizer, the chat template and the sampling defaults, rebuilt from GGUF's metadata as transformers' files."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CONTROL = 3
USER_DEFINED = 4
UNUSED = 5  # Kinds of token.

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT_4 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN_2 = _GPT_4.replace("{1,3}", "")  # Digits one by one.
# A combining mark stays in its word.
_QWEN_35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
_GPT_4O = rf"{_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
# GGUF only names how text is cut into words. For each: the patterns, and whether a whole token skips merging.
SPLITTERS = {
    "gpt-2": ([_GPT_2], False),
    "smollm": ([r"\p{N}", _GPT_2], False),
    "llama-bpe": ([_GPT_4], True),
    "llama3": ([_GPT_4], True),
    "dbrx": ([_GPT_4], False),
    "refact": ([r"\p{N}", _GPT_2], False),
    "glm4": ([_GPT_4], True),
    "chatglm-bpe": ([_GPT_4], True),
    "glm5": ([_GPT_4], True),
    "smaug-bpe": ([_GPT_4], True),  # SmolLM3's too. Their own tokenizers skip merging, though llama.cpp does not.
    "minimax-m2": ([_GPT_4O], False),  # MiniMax-M3's too.
    "qwen2": ([_QWEN_2], False),
    "deepseek-r1-qwen": ([_QWEN_2], False),
    "qwen35": ([_QWEN_35], False),
}
COMPOSING = "qwen2", "deepseek-r1-qwen", "qwen35"  # Their text is brought to Unicode's NFC first.
OPENING = "llama-bpe", "llama3"  # llama.cpp gives their text a BOS unless the file says not to.


def tokenizer_of(metadata: Mapping[str, Any]) -> str:
    kind = metadata["tokenizer.ggml.model"]
    splitter = metadata.get("tokenizer.ggml.pre")
    if kind != "gpt2" or splitter not in SPLITTERS:
        raise ValueError(f"its tokenizer is {kind} ({splitter}); only gpt2 ({', '.join(SPLITTERS)}) is supported")
    tokens = metadata["tokenizer.ggml.tokens"]
    (patterns, whole_words) = SPLITTERS[splitter]
    kinds = metadata.get("tokenizer.ggml.token_type") or [1] * len(tokens)
    vocabulary = {token: number for number, token in enumerate(tokens) if kinds[number] != UNUSED}
    merges = [tuple(merge.split(" ")) for merge in metadata.get("tokenizer.ggml.merges", ())]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    if splitter in COMPOSING:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    added = [(token, kind) for token, kind in zip(tokens, kinds, strict=True) if kind in (CONTROL, USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=kind == CONTROL) for token, kind in added])
    first = _added_to_text(metadata, "bos", by_default=splitter in OPENING)
    last = _added_to_text(metadata, "eos", by_default=False)
    if first or last:
        template = [*(each["id"] for each in first), "$A", *(each["id"] for each in last)]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=first + last)
    text: str = tokenizer.to_str()
    return text


def _added_to_text(metadata: Mapping[str, Any], name: str, by_default: bool) -> list[dict[str, Any]]:
    """The BOS or the EOS, if a plain prompt gets it, as `TemplateProcessing` takes a token."""
    key = f"tokenizer.ggml.{name}_token_id"
    if key not in metadata or not metadata.get(f"tokenizer.ggml.add_{name}_token", by_default):
        return []
    tokens = metadata["tokenizer.ggml.tokens"]
    if not 0 <= metadata[key] < len(tokens):
        raise ValueError(f"its {key} is {metadata[key]}, and it has {len(tokens)} tokens")
    return [{"id": name, "ids": [metadata[key]], "tokens": [tokens[metadata[key]]]}]


def tokenizer_config_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    numbers = {theirs: metadata.get(f"tokenizer.ggml.{name}_token_id") for name, theirs in names.items()}
    tokens = {name: metadata["tokenizer.ggml.tokens"][number] for name, number in numbers.items() if number is not None}
    return tokens | {"chat_template": metadata.get("tokenizer.chat_template")}


def generation_config_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    names = {
        "temp": "temperature",
        "top_k": "top_k",
        "top_p": "top_p",
        "min_p": "min_p",
        "penalty_repeat": "repetition_penalty",
    }
    defaults = {
        theirs: metadata[key] for name, theirs in names.items() if (key := f"general.sampling.{name}") in metadata
    }
    stops = [metadata[key] for name in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{name}_token_id") in metadata]
    stops.extend(metadata.get("tokenizer.ggml.eos_token_ids", ()))  # Ollama's files list their stop tokens here.
    return defaults | {"eos_token_id": stops}
