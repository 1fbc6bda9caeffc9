"""Which of the trunk's states a draft head gets."""

from engine.config.speculation import Speculation
from engine.errors import SettingsError
from models.checkpoint.heads import Head, check_boundaries
from models.config import ModelConfig


def boundaries_for(head: Head | None, speculation: Speculation, trunk: ModelConfig) -> tuple[int, ...]:
    """Those of `--draft-boundaries`, or else the head's own. An MTP head has none."""
    given = speculation.draft_boundaries
    if head is None or not head.boundaries:
        if given:
            raise SettingsError("--draft-boundaries is for any kind of head but MTP, and --draft-head names none")
        return ()
    try:
        check_boundaries(given or head.boundaries, len(head.boundaries), trunk.num_hidden_layers)
    except ValueError as error:
        raise SettingsError(f"--draft-boundaries: {error}" if given else f"--draft-head: {error}") from None
    return given or head.boundaries
