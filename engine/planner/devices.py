"""Devices by name, for planning without them. The figures are the makers' own, for dense bfloat16 products."""

from typing import NamedTuple


class DeviceSpec(NamedTuple):
    platform: str
    gib: float | None  # None for a kind of device, whose memory must be given.
    gbs: float
    tflops: float


def _apple(cores: int, ghz: float, gbs: float) -> DeviceSpec:
    """By its performance cores, which cannot draw all the bandwidth that its GPU can. That limit is an estimate."""
    return DeviceSpec("cpu", gib=None, gbs=min(gbs, 30 * cores), tflops=cores * ghz * 32 / 1000)


DEVICES = {
    # About an H100, a TPU v6e, and a server's CPU.
    "gpu": DeviceSpec("gpu", gib=None, gbs=3000, tflops=800),
    "tpu": DeviceSpec("tpu", gib=None, gbs=1600, tflops=900),
    "cpu": DeviceSpec("cpu", gib=None, gbs=200, tflops=3),
    "rtx3060": DeviceSpec("gpu", gib=12, gbs=360, tflops=25),
    "rtx3080": DeviceSpec("gpu", gib=10, gbs=760, tflops=60),
    "rtx3090": DeviceSpec("gpu", gib=24, gbs=936, tflops=71),
    "rtx4060ti": DeviceSpec("gpu", gib=16, gbs=288, tflops=44),
    "rtx4070": DeviceSpec("gpu", gib=12, gbs=504, tflops=58),
    "rtx4080": DeviceSpec("gpu", gib=16, gbs=717, tflops=97),
    "rtx4090": DeviceSpec("gpu", gib=24, gbs=1008, tflops=165),
    "rtx5080": DeviceSpec("gpu", gib=16, gbs=960, tflops=113),
    "rtx5090": DeviceSpec("gpu", gib=32, gbs=1792, tflops=210),
    "a6000": DeviceSpec("gpu", gib=48, gbs=768, tflops=155),
    "rtxpro6000": DeviceSpec("gpu", gib=96, gbs=1792, tflops=504),
    "l4": DeviceSpec("gpu", gib=22.5, gbs=300, tflops=121),
    "l40s": DeviceSpec("gpu", gib=45, gbs=864, tflops=362),
    "a100-40gb": DeviceSpec("gpu", gib=40, gbs=1555, tflops=312),
    "a100": DeviceSpec("gpu", gib=80, gbs=2039, tflops=312),
    "h100": DeviceSpec("gpu", gib=80, gbs=3350, tflops=989),
    "h200": DeviceSpec("gpu", gib=140, gbs=4800, tflops=989),
    "b200": DeviceSpec("gpu", gib=179, gbs=7700, tflops=2250),
    "v5e": DeviceSpec("tpu", gib=16, gbs=819, tflops=197),
    "v6e": DeviceSpec("tpu", gib=32, gbs=1640, tflops=918),
    "m1": _apple(cores=4, ghz=3.2, gbs=68),
    "m1pro": _apple(cores=8, ghz=3.2, gbs=200),
    "m1max": _apple(cores=8, ghz=3.2, gbs=400),
    "m1ultra": _apple(cores=16, ghz=3.2, gbs=800),
    "m2": _apple(cores=4, ghz=3.5, gbs=100),
    "m2pro": _apple(cores=8, ghz=3.5, gbs=200),
    "m2max": _apple(cores=8, ghz=3.5, gbs=400),
    "m2ultra": _apple(cores=16, ghz=3.5, gbs=800),
    "m3": _apple(cores=4, ghz=4.05, gbs=100),
    "m3pro": _apple(cores=6, ghz=4.05, gbs=150),
    "m3max": _apple(cores=12, ghz=4.05, gbs=400),
    "m3ultra": _apple(cores=24, ghz=4.05, gbs=819),
    "m4": _apple(cores=4, ghz=4.4, gbs=120),
    "m4pro": _apple(cores=10, ghz=4.5, gbs=273),
    "m4max": _apple(cores=12, ghz=4.5, gbs=546),
    "m5": _apple(cores=4, ghz=4.6, gbs=153),
}
