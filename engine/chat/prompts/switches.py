"""From the switch and the effort that clients send to the variables that one chat template heeds."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from engine.chat.dialects import Marks

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


class Switches:
    def __init__(self, probe: Callable[..., str], marks: Marks) -> None:
        """`probe` renders one question with the variables that it is given. It gives "" if the template refuses."""

        def switches_off(**variables: Any) -> bool:
            return probe(**variables).rstrip().endswith(marks.closer)

        def heeds(effort: str) -> bool:
            """The default changes nothing, so it is known only by its name in the prompt."""
            prompt = probe(reasoning_effort=effort)
            return prompt not in ("", usual) or bool(re.search(rf"\b{effort}\b", prompt, re.IGNORECASE))

        usual = probe()
        has_switch = switches_off(enable_thinking=False)
        self._has_modes = not has_switch and switches_off(thinking_mode="disabled")  # As MiniMax-M3's has.
        self.can_switch_off = has_switch or self._has_modes
        self._efforts = [effort for effort in EFFORTS if heeds(effort)]

    def translated(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        own = dict(variables)
        wanted = own.get("enable_thinking")
        if self._has_modes and wanted is not None:
            own.setdefault("thinking_mode", "enabled" if wanted else "disabled")
        if isinstance(own.get("clear_thinking"), bool):  # GLM's switch, whose opposite Qwen3.6 has.
            own.setdefault("preserve_thinking", not own["clear_thinking"])
        effort = own.get("reasoning_effort", "none" if wanted is False and not self.can_switch_off else None)
        if effort in EFFORTS and self._efforts:
            # GLM-5's templates take any effort that they lack for the greatest, even `low`.
            enough = (each for each in self._efforts if EFFORTS.index(each) >= EFFORTS.index(effort))
            own["reasoning_effort"] = next(enough, self._efforts[-1])
        return own
