"""Everything that can be set at start-up. Each field is a flag of `engine.serve`, and an argument of `Engine`."""

import os
import re
import ssl
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from engine.config.speculation import Location, Speculation
from engine.errors import SettingsError, first_fault
from engine.window import MAX_LANES, MAX_LINK_ROW_WIDTH
from transport.address import MOST_WORKERS, is_loopback, parse_address
from transport.credentials import ClusterKey
from transport.emulator import Link

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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

    model: Location = Field(default=DEFAULT_MODEL, min_length=1)
    revision: str | None = None
    cache_dir: Path = Path("~/.cache/farstage")
    threads: int | None = Field(default=None, ge=1, le=512)
    device: DeviceKind = "auto"
    memory_gib: float | None = Field(default=None, ge=0.01, le=1e6)
    kv_disk_gib: float | None = Field(default=None, ge=0, le=1e6)
    cpu_experts: int | Literal["auto"] = "auto"
    cluster_key: Path | None = None
    drain_timeout: float = Field(default=60.0, ge=0, le=1e6)

    @field_validator("cpu_experts", mode="before")
    @classmethod
    def _check_cpu_experts(cls, layers: object) -> object:
        if layers != "auto" and not (str(layers).isdecimal() and int(str(layers)) <= 1 << 16):
            raise ValueError("give a number of layers, or auto")
        return layers


class JobSettings(Flags):
    """How a host joins a `jax.distributed` job. Only `engine.serve` takes these."""

    distributed: bool = False
    coordinator: str | None = None
    num_hosts: int | None = Field(default=None, ge=1, le=4096)
    host_id: NonNegativeInt | None = None
    hosts_per_stage: PositiveInt | None = None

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

    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    cors_origin: tuple[str, ...] = ()
    allowed_host: tuple[str, ...] = ()
    api_key: tuple[str, ...] = Field(default=(), repr=False)
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None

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

    peers: tuple[str, ...] = ()
    spares: tuple[str, ...] = ()
    accept: str | None = None
    workers: int | None = Field(default=None, ge=1, le=MOST_WORKERS)
    insecure: bool = False
    local_stages: int | None = Field(default=None, ge=1, le=64)
    link_rtt_ms: NonNegativeFloat | None = None
    link_jitter_ms: NonNegativeFloat | None = None
    link_mbps: PositiveFloat | None = None
    split: tuple[PositiveInt, ...] = ()
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Literal["none", "int8", "int4"] = "none"
    kv_dtype: Literal["auto", "int8"] = "auto"
    wire_dtype: Literal["lossless", "bfloat16", "int8", "compact"] = "lossless"
    residual_dtype: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    link_row_width: int | None = Field(default=None, ge=1, le=MAX_LINK_ROW_WIDTH)
    tensor_parallel: PositiveInt | None = None
    download_only: bool = False
    chat_template: Path | None = None
    max_context: int | None = Field(default=None, ge=2)
    max_batch: int = Field(default=16, ge=1, le=MAX_LANES)
    kv_cache_gib: PositiveFloat | None = None
    typical_context: PositiveInt = 8192
    typical_reply: PositiveInt = 512
    typical_concurrency: int = Field(default=1, ge=1, le=MAX_LANES)
    stage_timeout: float = Field(default=120.0, gt=0, le=1e6)
    speculation: Speculation = Speculation()

    @property
    def stages(self) -> int:
        return self.local_stages or 1 + len(self.peers) + self.joining_workers

    @property
    def joining_workers(self) -> int:
        """How many to wait for at the start."""
        return (self.workers or 1) if self.accept else 0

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

    @model_validator(mode="after")
    def _check_joining(self) -> Self:
        if self.accept is None:
            if self.workers:
                raise ValueError("--workers is how many to wait for at --accept; give that too")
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
        if self.spares and not self.peers and not self.accept:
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
