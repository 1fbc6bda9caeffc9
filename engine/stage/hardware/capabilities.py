import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """What a stage tells the planner about itself. Bytes, and all rates, are for each device."""

    platform: str
    memory: int
    bandwidth: float
    devices: int = 1  # Over all its hosts.
    hosts: int = 1
    cpu_experts: int = 0
    ram: int = 0
    ram_bandwidth: float = 0.0
    cores: str = ""  # Equal on stages that take turns at the same cores.
    matrix_rate: float = math.inf  # Floating-point operations per second.
    ram_matrix_rate: float = math.inf  # That of the CPU kernels, for experts in RAM.
    integer_gain: float = 2.0  # How many times as fast the CPU kernels multiply by integer codes.
    auto_experts: bool = False  # The planner chooses how many layers' experts stay in RAM.
    copy_bandwidth: float = 0.0  # From RAM to the device, if its kernels can fetch experts from there.
