"""The tokens that begin a prompt and end a reply, however a checkpoint's files name them."""

import json
import shutil

import httpx
import pytest
import tokenizers
import transformers

from engine.text.turns import end_tokens
from engine.tokenizer import Tokenizer
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.gguf.vocabulary import tokenizer_of
from models.errors import ModelError
from tests import tiny
from tests.helpers import served
from tests.workers import fake_stages

BOS = 256


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama")[1], tmp_path / "model")


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def open_with_bos(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))


def test_an_end_token_is_read_however_its_number_is_written_or_else_refused_by_name(folder, cache_dir):
    def read(given):
        change(folder / "generation_config.json", eos_token_id=given)
        checkpoint = Checkpoint(str(folder), cache_dir)
        return end_tokens(checkpoint, Tokenizer(checkpoint), eos_token=None)

    assert [read(given) for given in (2, 2.0, "2", [2.0, None], ["2", -1])] == [{2}] * 5
    change(folder / "config.json", eos_token_id="7")
    assert read(None) == read([]) == {7}
    for given in 2.5, True, "</s>", [[2]]:
        with pytest.raises(ModelError, match=r"generation_config\.json: eos_token_id: .* is not a token id"):
            read(given)


def test_qwens_turn_ends_though_its_files_name_only_the_end_of_text(folder, cache_dir):
    tiny.write_tokenizer(folder, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    (folder / "generation_config.json").unlink()
    change(folder / "config.json", eos_token_id=None)
    checkpoint = Checkpoint(str(folder), cache_dir)
    tokenizer = Tokenizer(checkpoint)
    ends = end_tokens(checkpoint, tokenizer, eos_token="<|endoftext|>")
    assert ends == {tokenizer.token_id("<|endoftext|>"), tokenizer.token_id("<|im_end|>")}


@pytest.mark.parametrize(
    ("architecture", "splitter", "keys", "expected"),
    [
        ("llama", "llama-bpe", {}, [1, 0]),
        ("llama", "llama-bpe", {"add_bos_token": False}, [0]),
        ("llama", "smollm", {}, [0]),
        ("smollm3", "smaug-bpe", {}, [0]),
        ("glm-dsa", "glm5", {}, [0]),
        ("qwen2", "deepseek-r1-qwen", {"add_bos_token": True}, [1, 0]),
        ("glm4moe", "glm4", {"add_eos_token": True}, [0, 2]),
    ],
)
def test_a_ggufs_text_gets_the_tokens_that_llama_cpp_adds(architecture, splitter, keys, expected):
    own = {"model": "gpt2", "pre": splitter, "tokens": ["a", "<s>", "</s>"], "bos_token_id": 1, "eos_token_id": 2}
    metadata = {f"tokenizer.ggml.{name}": value for name, value in (own | keys).items()}
    tokenizer = Tokenizer.from_text(tokenizer_of(metadata | {"general.architecture": architecture}))
    first, last = tokenizer.around_text
    assert tokenizer.encode("a", add_special_tokens=True) == [*first, 0, *last] == expected
    assert tokenizer.encode("a", add_special_tokens=False) == [0]


@pytest.mark.parametrize("add_bos_token", [False, True])
@pytest.mark.parametrize("is_in_tokenizer_json", [False, True])
def test_a_folders_text_gets_the_tokens_that_transformers_adds(folder, cache_dir, add_bos_token, is_in_tokenizer_json):
    keys = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "add_bos_token": add_bos_token}
    change(folder / "tokenizer_config.json", **keys)
    if is_in_tokenizer_json:
        open_with_bos(folder)
    ours = Tokenizer(Checkpoint(str(folder), cache_dir))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text in "", "a", "<s>a":
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)


def test_a_request_says_whether_its_prompt_gets_a_bos(folder, cache_dir):
    def count(route, **fields):
        reply = http.post(route, json=fields | {"max_tokens": 1}).json()
        return reply.get("count") or reply["usage"]["prompt_tokens"]

    open_with_bos(folder)
    with fake_stages(), served(folder, cache_dir) as url, httpx.Client(base_url=url) as http:
        for route in "/v1/completions", "/tokenize":
            assert count(route, prompt="ab") == count(route, prompt="ab", add_special_tokens=True) == 3
            assert count(route, prompt="ab", add_special_tokens=False) == 2
        assert count("/v1/completions", prompt=[97, 98]) == 2
        messages = [{"role": "user", "content": "ab"}]
        for route in "/v1/chat/completions", "/tokenize":
            assert count(route, messages=messages, add_special_tokens=True) == count(route, messages=messages) + 1
