"""Write a layer package, from which each stage downloads and reads only its own layers. Run it again to resume."""

import logging
from pathlib import Path

from filelock import FileLock, Timeout

from engine.cli import flags
from engine.errors import SettingsError
from engine.progress import Bars

log = logging.getLogger(__name__)


def main() -> None:
    parser = flags.Parser("engine.pack", __doc__)
    flags.add_model_flags(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="an empty folder, or an unfinished package"
    )
    flags.add_fields(parser, "weights", "quantize")
    given = vars(parser.parse_args())
    with flags.command():
        settings = flags.read_settings(given)
        out = given["out"].expanduser().absolute()
        bars = Bars()
        from models.checkpoint.checkpoint import Checkpoint
        from models.checkpoint.packing import LOCK, write_package

        source = Checkpoint(settings.model, settings.cache_dir.expanduser(), settings.revision)
        out.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(out / LOCK, timeout=0):
                manifest = write_package(source, out, settings.quantize, bars.of(out.name))
        except Timeout:
            raise SettingsError(f"another run is packing into {out}") from None
        finally:
            bars.close()
        (out / LOCK).unlink(missing_ok=True)
        size = sum(file.size for part in manifest.parts.values() for file in part.files.values())
        log.info("wrote %d parts, %.2f GB; serve it with --model %s", len(manifest.parts), size / 1e9, given["out"])
