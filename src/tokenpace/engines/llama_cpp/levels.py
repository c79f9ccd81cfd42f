"""Requantizes a GGUF model to types with fewer bits, with llama-quantize."""

import os
import re
import subprocess
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from shutil import which

from tokenpace.errors import MeasureError
from tokenpace.records import Settings

QUANTIZER = "llama-quantize"
# Those that are likeliest to be fastest come first, as a short budget leaves the last untried.
_LEVELS = ("Q8_0", "Q4_0", "Q4_K_M", "Q6_K", "Q5_K_M")


@dataclass(frozen=True)
class Level:
    """One quantization of a source file, which is made when it is first needed."""

    name: str
    source: str
    path: str


def quantizer(settings: Settings) -> str | None:
    """Find llama-quantize: beside the variant's own llama-server, or else on PATH."""
    server = "server" in settings and which(os.path.expanduser(settings["server"]))  # noqa: PTH111
    return (server and which(Path(server).with_name(QUANTIZER))) or which(QUANTIZER)


def levels_below(source: Path, quantization: str, folder: Path) -> list[Level]:
    """Return the quantization types with fewer bits than this file's, each with its output path in `folder`."""
    status = source.stat()
    # A file is reused only for the very same source, and not for another of its name or a newer version of it.
    digest = sha256(os.fsencode(f"{source.resolve()}/{status.st_size}/{status.st_mtime_ns}")).hexdigest()[:8]
    names = (name for name in _LEVELS if _bits(name) < _bits(quantization))
    return [Level(name, str(source), str(folder / f"{source.stem}-{digest}-{name}.gguf")) for name in names]


def _bits(quantization: str) -> int:
    """Return the nominal bits per weight of a type such as Q4_K_M or BF16, or 0 if its name has no number."""
    found = re.search(r"\d+", quantization)
    return int(found[0]) if found else 0


def make(level: Level, program: str, seconds: float) -> None:
    """Write the quantized file, or raise `TimeoutError` if that takes too long. No partial file is left behind."""
    target = Path(level.path)
    partial = target.with_name(f"{target.name}.{os.getpid()}.part")
    words = [program, "--allow-requantize", str(Path(level.source).absolute()), str(partial.absolute()), level.name]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds, check=True)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    except subprocess.CalledProcessError as error:
        last_lines = error.output.decode(errors="replace").strip().splitlines()[-2:]
        raise MeasureError("error", f"{QUANTIZER} failed: {' | '.join(last_lines)[-300:]}") from None
    except OSError as error:
        raise MeasureError("error", f"cannot make {target}: {error.strerror}") from None
