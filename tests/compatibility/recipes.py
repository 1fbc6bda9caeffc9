"""Inputs that are the same on every machine, and descriptions of what a release makes of them.

`record.py` runs these under the release, and the tests run them under this tree. They import nothing of ours but the
tiny tokenizer, so they read stored files as any other program would.
"""

import hashlib
import json
import math
import zlib

import httpx
import ml_dtypes
import numpy as np
import safetensors.numpy
import tensorstore
from prometheus_client.parser import text_string_to_metric_families

from tests import tiny

HIDDEN = 64
VOCAB = 258
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "eos_token_id": tiny.EOS,
}
MATRICES = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
NORMS = ["input_layernorm", "post_attention_layernorm"]

SAYS_A = {"logit_bias": {"97": 100}, "temperature": 0, "speculation": {"strategy": "ngram", "fixed_window": True}}
CHAT = SAYS_A | {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
EXTRAS = {"return_token_ids": True, "return_sources": True, "stream_options": {"include_usage": True}}
GENERATING = {
    "/v1/chat/completions": CHAT | EXTRAS,
    "/v1/completions": SAYS_A | EXTRAS | {"prompt": "Hello"},
    "/v1/responses": SAYS_A | {"input": "Hello", "max_output_tokens": 12},
    "/v1/messages": CHAT,
}
REQUESTS = {
    **dict.fromkeys(["/health", "/metrics", "/v1/models", "/v1/models/tiny", "/v1/models/other"]),
    **dict.fromkeys(["/", "/page/pipeline", "/page/page.js", "/page/page.css"]),
    **GENERATING,
    **{f"{route} streamed": body | {"stream": True} for route, body in GENERATING.items()},
    **{f"{route} refused": {} for route in GENERATING},
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [97]},
}


def values(name, shape):
    """Float32 values that bfloat16 holds exactly. A hash draws them, since a library's generator may change."""
    drawn = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8).reshape(shape)
    return (1 + drawn // 16 / 32 if "norm" in name else drawn / 512).astype(np.float32)


def write_model(folder):
    shapes = {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        "lm_head.weight": (VOCAB, HIDDEN),
        "model.norm.weight": (HIDDEN,),
    }
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": (HIDDEN, HIDDEN) for name in MATRICES}
        shapes |= {f"model.layers.{layer}.{name}.weight": (HIDDEN,) for name in NORMS}
    tensors = {name: values(name, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tiny.write_tokenizer(folder)
    return folder


def head_tensors(shapes):
    tensors = {name: values(name, shape) for name, shape in shapes.items()}
    return tensors | {"draft_tokens": np.arange(VOCAB, dtype=np.int32)}


def digest(*chunks):
    return f"{zlib.crc32(b''.join(chunks)):08x}"


def package_contents(folder):
    """For each part, a digest of every key and value in its database. Its files have random names."""
    contents = {}
    for part in sorted(path for path in folder.iterdir() if path.is_dir()):
        database = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{part.absolute()}/"}).result()
        keys = sorted(database.list().result())
        contents[part.name] = digest(*(key + database[key] for key in keys))
    return contents


def tensors_digest(store, manifest):
    """Of the values of every tensor that a package lists."""
    names = sorted(name for part in manifest["parts"].values() for name in part["tensors"])
    return digest(*(store.values(name).astype(np.float32).tobytes() for name in names))


def answers_of(url):
    """For each request: the status, the media type, and the path of each field in the JSON that came back."""
    answers = {}
    for name, body in REQUESTS.items():
        route = name.split()[0]
        response = httpx.request("GET" if body is None else "POST", url + route, json=body, timeout=120)
        media_type = response.headers["content-type"].partition(";")[0]
        documents = [response.json()] if media_type == "application/json" else []
        if media_type == "text/event-stream":
            documents = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        paths = {path for document in documents for path in _paths(document, "")}
        answers[name] = sorted({str(response.status_code), media_type, *paths})
    return answers


def _paths(value, path):
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _paths(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from _paths(member, path)
    else:
        yield f"{path}={value}" if path.endswith((".type", ".object")) else path


def metrics_of(url):
    """Each family with its type, and each series with the names of its labels."""
    facts = set()
    for family in text_string_to_metric_families(httpx.get(f"{url}/metrics").text):
        facts.add(f"{family.name} {family.type}")
        facts |= {f"{sample.name}{{{','.join(sorted(sample.labels))}}}" for sample in family.samples}
    return sorted(facts)
