"""How the kernels reach experts in RAM."""

from typing import Any

import numpy as np

from models.kernels.cuda import driver, streaming
from models.kernels.operands import MlpWeights


class CudaBus:
    """A device that is a CPU runs the emulator, which reads any memory."""

    def pin(self, block: np.ndarray, device: Any) -> int:
        if device.platform == "cpu":
            return int(block.ctypes.data)
        try:
            return driver.pin(block, device.local_hardware_id)
        except driver.DriverError as error:
            raise MemoryError(f"the driver would not pin {block.nbytes >> 20} MiB of RAM: {error}") from None

    def unpin(self, block: np.ndarray, device: Any) -> None:
        if device.platform != "cpu":
            driver.unpin(block, device.local_hardware_id)

    def can_fetch(self, experts: MlpWeights) -> bool:
        return streaming.can_fetch(experts)
