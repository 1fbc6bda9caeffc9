"""Everything that can be set at start-up. Each field is a flag of `engine.serve`, and an argument of `Engine`."""

import os
import re
import ssl
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from engine.config.options import option
from engine.config.speculation import Location, Speculation
from engine.errors import SettingsError, first_fault
from engine.window import MAX_LANES, MAX_LINK_ROW_WIDTH
from transport.address import HOST_NAME, MOST_WORKERS, is_loopback, parse_address
from transport.credentials import ClusterKey
from transport.emulator import Link

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
API_KEYS = "FARSTAGE_API_KEY"
_FLAGS = {"strategy": "speculation", "window": "speculative_window"}
DeviceKind = Literal["auto", "cpu", "gpu", "tpu", "cuda-emulator"]


class Flags(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, **fields: Any) -> Self:
        try:
            return cls(**fields)
        except ValidationError as error:
            path, message = first_fault(error)
            names = [name for name in path.split(".") if not name.isdecimal()]
            raise SettingsError(f"{flag(names[-1])}: {message}" if path else message) from None


class HostSettings(Flags):
    """Each host's own."""

    model: Location = option(
        DEFAULT_MODEL,
        None,
        "a Hugging Face id (ID:Q4_K_M for GGUF), a folder, a GGUF file or a layer package",
        min_length=1,
    )
    revision: str | None = option(None, None, "a branch, tag or commit of the Hugging Face model")
    cache_dir: Path = option(Path("~/.cache/farstage"), "DIR", "for downloads, kernels, compiled steps and KV")
    threads: int | None = option(None, "N", "for the CPU kernels (default: one for each core)", ge=1, le=512)
    device: DeviceKind = option("auto", None, "auto takes an accelerator if JAX finds one; cuda-emulator is for tests")
    memory_gib: float | None = option(
        None, "GIB", "the most to use, over all its devices (default: all)", ge=0.01, le=1e6
    )
    kv_disk_gib: float | None = option(
        None,
        "GIB",
        "the most KV to keep on disk; 0 for none (default: a quarter of the free disk, up to 100)",
        ge=0,
        le=1e6,
    )
    cpu_experts: int | Literal["auto"] = option(
        "auto", "N|auto", "keep the experts of N layers in RAM; auto keeps as few as will fit"
    )
    cluster_key: Path | None = option(None, "FILE", "from `farstage keygen`, on every host: links then use mutual TLS")
    drain_timeout: float = option(60.0, "SECONDS", "let replies end after SIGTERM", ge=0, le=1e6)

    @field_validator("cpu_experts", mode="before")
    @classmethod
    def _check_cpu_experts(cls, layers: object) -> object:
        if layers != "auto" and not (str(layers).isdecimal() and int(str(layers)) <= 1 << 16):
            raise ValueError("give a number of layers, or auto")
        return layers


class JobSettings(Flags):
    """How a host joins a `jax.distributed` job. Only `engine.serve` takes these."""

    distributed: bool = option(False, None, "find the job from Slurm or the TPU pod")
    coordinator: str | None = option(None, "HOST:PORT", "an address of host 0")
    num_hosts: int | None = option(None, "N", "of the job", ge=1, le=4096)
    host_id: int | None = option(None, "I", "from 0; host 0 serves HTTP", ge=0)
    hosts_per_stage: int | None = option(None, "K", "default: 1, or a whole TPU slice", gt=0)

    @field_validator("coordinator")
    @classmethod
    def _check_coordinator(cls, address: str) -> str:
        if not parse_address(address)[1]:
            raise ValueError("the other hosts must know its port, so it cannot be 0")
        return address

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        counted = [self.num_hosts is not None, self.host_id is not None]
        if self.distributed and any(counted):
            raise ValueError("--distributed finds --num-hosts and --host-id itself; give one or the other")
        if not self.distributed and not (self.coordinator and all(counted)):
            raise ValueError("a job needs --distributed, or all of --coordinator, --num-hosts and --host-id")
        if self.num_hosts and (self.host_id or 0) >= self.num_hosts:
            raise ValueError(f"--host-id runs from 0 to {self.num_hosts - 1}")
        return self


class EndpointSettings(Flags):
    """Only `engine.serve` takes these."""

    host: str = option("127.0.0.1", None, "the address on which clients are served")
    port: int = option(8000, None, "for clients and the chat page")
    served_model_name: str | None = option(None, "NAME", "default: --model, as typed")
    cors_origin: tuple[str, ...] = option((), "ORIGIN", "let pages from there call us; * for any. Repeatable")
    allowed_host: tuple[str, ...] = option((), "NAME", "a proxy's name for a keyless server. Repeatable")
    api_key: tuple[str, ...] = option((), "KEY", f"require a key. Repeatable; or ${API_KEYS}, with commas", repr=False)
    ssl_certfile: Path | None = option(None, "FILE", "serve HTTPS with this PEM certificate")
    ssl_keyfile: Path | None = option(None, "FILE", "its private key, unless that is in the same file")

    @field_validator("api_key")
    @classmethod
    def _check_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise ValueError("a key must be printable ASCII with no space, and not empty")
        return keys

    @field_validator("allowed_host")
    @classmethod
    def _check_hosts(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?|\[?[\da-f]*(:[\da-f]*){2,7}\]?", name.lower(), re.ASCII):
                raise ValueError(f"{name!r} is not a host's name; give one such as llm.example.com, with no port")
        return tuple(name.lower().strip("[].") for name in names)

    @model_validator(mode="after")
    def _check_hosts_apply(self) -> Self:
        if self.allowed_host and self.api_key:
            raise ValueError("--allowed-host is for a server with no API key; with one, every name is allowed")
        return self

    @model_validator(mode="after")
    def _check_certificate(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        try:
            if self.ssl_certfile:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.ssl_certfile, self.ssl_keyfile, "")
        except OSError as error:
            cause = "they are not a PEM certificate and its unlocked key" if isinstance(error, ssl.SSLError) else None
            raise ValueError(f"--ssl-certfile and --ssl-keyfile: {cause or str(error.strerror).lower()}") from None
        return self


class Settings(HostSettings):
    """Stage 0's, which tells the workers what they need of them."""

    invite: str | None = option(
        None, "HOST:PORT", "where friends reach this host; prints the line that each of them runs"
    )
    peers: tuple[str, ...] = option((), "HOST:PORT,…", "workers that listen, in pipeline order")
    spares: tuple[str, ...] = option((), "HOST:PORT,…", "workers that may replace a lost one")
    accept: str | None = option(
        None, "HOST:PORT", "let workers join there; with --invite, only if the port to bind is another"
    )
    workers: int | None = option(
        None, "N", "how many workers to invite, or to wait for at --accept (default: 1)", ge=1, le=MOST_WORKERS
    )
    insecure: bool = option(False, None, "listen or join beyond loopback, though there is no --cluster-key")
    local_stages: int | None = option(None, "N", "run N stages as processes on this machine", ge=1, le=64)
    link_rtt_ms: float | None = option(None, "MS", "emulate this round trip between local stages", ge=0)
    link_jitter_ms: float | None = option(None, "MS", "vary each crossing of that link by up to this much", ge=0)
    link_mbps: float | None = option(None, "MBPS", "limit that link's bandwidth", gt=0)
    split: tuple[PositiveInt, ...] = option((), "N,…", "layers per stage (default: the fastest that fits)")
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto", None, "of KV and arithmetic; auto never rounds weights"
    )
    quantize: Literal["none", "int8", "int4"] = option("none", None, "round the weights to this many bits")
    kv_dtype: Literal["auto", "int8"] = option("auto", None, "int8 halves the cache; auto follows --dtype")
    wire_dtype: Literal["lossless", "bfloat16", "int8", "compact"] = option(
        "lossless", None, "of activations on links; compact rounds them to about 5 bits, for a thin uplink"
    )
    residual_dtype: Literal["auto", "float32", "bfloat16", "int8"] = option(
        "auto", None, "round activations after every layer, so that links carry that type exactly; auto follows --dtype"
    )
    link_row_width: int | None = option(
        None, "N", "to measure a link: pad rows to N values, as a wider model's", ge=1, le=MAX_LINK_ROW_WIDTH
    )
    tensor_parallel: int | None = option(None, "N", "devices for each stage (default: all that it has)", gt=0)
    download_only: bool = option(False, None, "have every stage download its layers, then exit")
    chat_template: Path | None = option(None, "FILE", "a Jinja template, in place of the model's own")
    max_context: int | None = option(None, "TOKENS", "default: the model's, if the KV pool holds that", ge=2)
    max_batch: int = option(16, "N", "requests decoding at once", ge=1, le=MAX_LANES)
    kv_cache_gib: float | None = option(
        None, "GIB", "each stage's KV pool (default: an eighth of a CPU's memory, or all that a card has left)", gt=0
    )
    typical_context: int = option(8192, "TOKENS", "the prompt that the split is for", gt=0)
    typical_reply: int = option(512, "TOKENS", "the reply that it is for", gt=0)
    typical_concurrency: int = option(1, "N", "the requests at once that it is for", ge=1, le=MAX_LANES)
    stage_timeout: float = option(120.0, "SECONDS", "requests wait this long for a lost stage", gt=0, le=1e6)
    speculation: Speculation = Speculation()

    @property
    def stages(self) -> int:
        return self.local_stages or 1 + len(self.peers) + self.joining_workers

    @property
    def joining_workers(self) -> int:
        """How many to wait for at the start."""
        return (self.workers or 1) if self.join_address else 0

    @property
    def join_address(self) -> str | None:
        """That stage 0 binds for workers that join."""
        if self.accept or not self.invite:
            return self.accept
        host, port = parse_address(self.invite)
        return self.invite if is_loopback(host) else f"0.0.0.0:{port}"

    @property
    def link(self) -> Link | None:
        """The emulated link between local stages."""
        link = Link(self.link_rtt_ms or 0.0, self.link_jitter_ms or 0.0, self.link_mbps)
        return None if link == Link() else link

    @field_validator("peers", "spares")
    @classmethod
    def _check_peers(cls, peers: tuple[str, ...]) -> tuple[str, ...]:
        if len({parse_address(peer) for peer in peers}) < len(peers):
            raise ValueError("a worker is named twice, and can be only one stage")
        return peers

    @field_validator("accept")
    @classmethod
    def _check_accept(cls, address: str | None) -> str | None:
        if address is not None:
            parse_address(address)
        return address

    @field_validator("invite")
    @classmethod
    def _check_invite(cls, address: str | None) -> str | None:
        if address is not None:
            host, port = parse_address(address)
            if not port or host in ("0.0.0.0", "::") or not HOST_NAME.fullmatch(host):
                raise ValueError("give the name or address, and the port, at which your friends reach this host")
        return address

    @model_validator(mode="after")
    def _check_joining(self) -> Self:
        if self.invite:
            if self.local_stages:
                raise ValueError("--invite and --local-stages are two ways to get stages; give one")
            if self.insecure:
                raise ValueError("--invite always encrypts its links, so it takes no --insecure")
        elif self.accept is None:
            if self.workers:
                raise ValueError("--workers is how many to wait for at --accept or --invite; give one of those too")
            if self.insecure:
                raise ValueError(
                    "--insecure lets a link go beyond loopback with no key; give it with --listen, --join or --accept"
                )
        elif self.local_stages:
            raise ValueError("--accept and --local-stages are two ways to get stages; give one")
        elif not (is_loopback(parse_address(self.accept)[0]) or self.cluster_key or self.insecure):
            risk = "anyone who reaches that port could join, and read every prompt"
            raise ValueError(
                f"--accept {self.accept}: {risk}; give --cluster-key, or on a private network add --insecure"
            )
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.peers and self.local_stages:
            raise ValueError("--peers and --local-stages are two ways to get stages; give one")
        if self.spares and not self.peers and not self.join_address:
            raise ValueError("--spares stand in for --peers, and there are none")
        if both := set(self.spares) & set(self.peers):
            raise ValueError(f"{min(both)} is among both --peers and --spares")
        for name in "link_rtt_ms", "link_jitter_ms", "link_mbps":
            if getattr(self, name) is not None and (self.local_stages or 1) < 2:
                raise ValueError(f"{flag(name)} emulates the link between local stages; give --local-stages 2 or more")
        if self.wire_dtype != "lossless" and self.stages < 2:
            raise ValueError("--wire-dtype is for the links between stages, and there is only one stage")
        if self.link_row_width and self.stages < 2:
            raise ValueError("--link-row-width is for the links between stages, and there is only one stage")
        if self.wire_dtype == "bfloat16" and self.residual_dtype == "int8":
            raise ValueError("--residual-dtype int8 sends fewer bytes than --wire-dtype bfloat16; leave that out")
        if self.split and len(self.split) != self.stages:
            raise ValueError(f"--split has {len(self.split)} numbers, and the pipeline has {self.stages} stages")
        if self.speculation.strategy == "draft" and not self.speculation.draft_model:
            raise ValueError("--speculation draft needs a --draft-model")
        return self


def read_key(settings: HostSettings) -> ClusterKey | None:
    try:
        return ClusterKey.read(settings.cluster_key) if settings.cluster_key else None
    except ValueError as error:
        raise SettingsError(f"--cluster-key {settings.cluster_key}: {error}") from None


def claim_platform(settings: HostSettings) -> None:
    """For our own processes, before JAX is imported: a stage on the CPU leaves the machine's accelerators alone."""
    if settings.device in ("cpu", "cuda-emulator"):
        os.environ["JAX_PLATFORMS"] = "cpu"


def flag(name: str) -> str:
    return "--" + _FLAGS.get(name, name).replace("_", "-")
