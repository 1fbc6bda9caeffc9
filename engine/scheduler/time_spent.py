"""Where a request's time has gone."""

import dataclasses


@dataclasses.dataclass(slots=True)
class TimeSpent:
    """In seconds. Where windows overlap, each is charged only the time since the output before its own."""

    queue: float = 0.0
    disk: float = 0.0  # Loading its pages.
    prompt_compute: float = 0.0
    prompt_link: float = 0.0
    reply_compute: float = 0.0
    reply_link: float = 0.0

    def add_window(self, seconds: float, compute: float, *, is_prompt: bool) -> None:
        """What the stages' `compute` does not explain of those seconds is the links' delay and bandwidth."""
        compute = min(compute, seconds)
        if is_prompt:
            self.prompt_compute += compute
            self.prompt_link += seconds - compute
        else:
            self.reply_compute += compute
            self.reply_link += seconds - compute

    def copy(self) -> "TimeSpent":
        return TimeSpent(
            self.queue, self.disk, self.prompt_compute, self.prompt_link, self.reply_compute, self.reply_link
        )
