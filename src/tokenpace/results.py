"""The results file: JSON Lines, a header and then one record a line, only ever appended to."""

import fcntl
import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import count, pairwise
from pathlib import Path
from time import strftime
from typing import Any, BinaryIO, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tokenpace.errors import InputError
from tokenpace.records import Compilation, End, Failure, Header, Loaded, Notice, Record, Run, Shape, Trial

FORMAT = 1
DEFAULT_FOLDER = Path("tokenpace-results")
_MAX_HEADER_BYTES = 16 << 20
_OPENING = b'{"type":"header",'
_KINDS = {kind.__name__.lower(): kind for kind in (Header, Loaded, Trial, Compilation, Failure, Notice, End)}
_READERS: dict[str, TypeAdapter[Any]] = {name: TypeAdapter(kind) for name, kind in _KINDS.items()}


class _Criteria(BaseModel, strict=True, defer_build=True):
    """The options of a saved plan that its analysis depends on."""

    num_trials: int | None
    precision: float = Field(ge=0)
    margin: float = Field(ge=0)
    slo: dict[Literal["ttft", "tpot", "latency"], float] = {}
    slo_target: float = 1
    max_error_rate: float = 0
    fail_if_slower: float | None = Field(ge=0)
    fail_if_memory_grows: float | None = Field(ge=0)


def _plain(value: Any) -> Any:
    if isinstance(value, array):
        return value.tolist()
    if is_dataclass(value):
        # Fields at a default of None are left out, since traces are many.
        pairs = ((field, getattr(value, field.name)) for field in fields(value))
        return {field.name: item for field, item in pairs if item is not None or field.default is not None}
    raise TypeError(f"cannot save a {type(value).__name__}")


def _json(value: Any) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":"), allow_nan=False).encode()


def _encode(record: Header | Record) -> Iterator[bytes]:
    """A line, in pieces, as a long trial's is many times the size of its records."""
    line = {"type": type(record).__name__.lower(), **_plain(record)}
    traces = line.pop("traces", None)
    yield _json(line).removesuffix(b"}")
    if traces is not None:
        yield b',"traces":['
        yield from (b"," * bool(number) + _json(trace) for number, trace in enumerate(traces))
        yield b"]"
    yield b"}\n"


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a measurement")


def _decode(line: bytes) -> Any:
    data = json.loads(line, parse_constant=_refuse_constant)
    if not isinstance(data, dict) or data.get("type") not in list(_READERS):
        raise ValueError("unknown record type")
    if data["type"] == "header" and isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise InputError(f"has format {data['format']}, and this tokenpace reads up to {FORMAT}: upgrade it")
    return _READERS[data["type"]].validate_python(data)


def _check_trial(trial: Trial, run: Run) -> None:
    if not trial.traces:
        raise ValueError("a trial has no requests")
    if trial.variant not in run.loaded:
        raise ValueError(f"the variant {trial.variant!r} was never loaded")
    for trace in trial.traces:
        if any(before > after for before, after in pairwise((trace.start, *trace.ticks))):
            raise ValueError("a request's times are out of order")
        if min(trace.prompt_tokens, trace.generated_tokens) < 0:
            raise ValueError("a count is negative")


def _check_sizes(record: Any) -> None:
    """Those that the analysis divides by."""
    sizes: list[float] = []
    if isinstance(record, Loaded) and isinstance(shape := record.shape, Shape):
        sizes = [shape.dense_bytes, shape.head_parameters, 1.000001 - shape.active_share, 1e-9 + shape.active_share]
    for limits in (record.limits or {}).values() if isinstance(record, End) else ():
        sizes += [limits.bandwidth, limits.matmul.get("float32", 0), *limits.matmul.values()]
    if not all(0 < size < 1e30 for size in sizes):
        raise ValueError("a size is impossible")


def _read_header(file: BinaryIO, path: Path) -> Header:
    try:
        header = _decode(file.readline(_MAX_HEADER_BYTES))
        _Criteria.model_validate(getattr(header, "plan", None))
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, Header) or not (header.variants and header.cases):
        raise InputError(f"{path} is not a tokenpace results file (the .jsonl file that a run saves)")
    return header


def _read_run(file: BinaryIO, path: Path) -> tuple[Run, int]:
    """The run, and how many bytes of the file hold whole records."""
    run = Run(_read_header(file, path))
    whole = file.tell()
    for number, line in enumerate(file, start=2):
        try:
            record = _decode(line) if line.strip() else None
            if isinstance(record, Trial):
                _check_trial(record, run)
            _check_sizes(record)
        except (ValueError, RecursionError, OverflowError) as error:
            if not line.endswith(b"\n"):
                run.add(Notice("torn_line", f"The last line of {path} was cut short, and is left out."))
                break
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise InputError(f"{path}, line {number}, is damaged: {cause}") from None
        if isinstance(record, Header):
            raise InputError(f"{path}, line {number}, starts a second run: keep each run in its own file")
        if record:
            run.add(record)
        whole += len(line)
    return run, whole


def read_run(path: Path) -> Run:
    try:
        with path.open("rb") as file:
            return _read_run(file, path)[0]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def is_results_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def _differences(old: Header, new: Header) -> list[str]:
    # Options that an older file does not know were at their defaults.
    names = [name for name, value in old.plan.items() if new.plan.get(name) != value]
    names += [name for name in ("command", "variants", "cases") if getattr(old, name) != getattr(new, name)]
    machine = ("cpu", "cores", "gpus")
    return names + [f"machine ({k})" for k in machine if old.environment.get(k) != new.environment.get(k)]


def latest_like(header: Header) -> Path:
    """The newest file in the default folder that was made by this plan."""
    for path in sorted(DEFAULT_FOLDER.glob("*.jsonl"), key=lambda p: p.stat().st_mtime, reverse=True):
        with path.open("rb") as file:
            try:
                if not _differences(_read_header(file, path), header):
                    return path
            except InputError:
                continue
    raise InputError(f"nothing to resume: no file in {DEFAULT_FOLDER}/ has this plan. Name one with -o.")


class SaveError(InputError):
    """The results file can take no more, as on a full disk."""


class ResultsFile:
    """An open results file, and the run that it holds."""

    def __init__(self, path: Path, file: BinaryIO, run: Run) -> None:
        self.path = path
        self.run = run
        self._file = file

    @classmethod
    def create(cls, path: Path | None, header: Header) -> "ResultsFile":
        stem = f"{strftime('%Y%m%d-%H%M%S')}-{header.command}"
        for attempt in count(1):
            target = path or DEFAULT_FOLDER / (f"{stem}-{attempt}.jsonl" if attempt > 1 else f"{stem}.jsonl")
            try:
                if not path:
                    DEFAULT_FOLDER.mkdir(exist_ok=True)
                file = target.open("xb")
                break
            except OSError as error:
                if not target.is_file():
                    raise InputError(f"cannot write {target}: {error.strerror}") from None
                if path:
                    raise InputError(f"{path} exists. Name a new file, or pass --resume.") from None
        _lock(file, target)
        results = cls(target, file, Run(header))
        results._write(_encode(header))
        return results

    @classmethod
    def resume(cls, path: Path, header: Header) -> "ResultsFile":
        try:
            file = path.open("r+b")
        except OSError as error:
            raise InputError(f"cannot resume {path}: {error.strerror}") from None
        try:
            _lock(file, path)
            run, whole = _read_run(file, path)
            if changed := _differences(run.header, header):
                raise InputError(f"cannot resume {path}: it has a different plan ({', '.join(changed)})")
        except InputError:
            file.close()
            raise
        file.truncate(whole)
        file.seek(whole - 1)
        results = cls(path, file, run)
        if file.read() != b"\n":
            results._write([b"\n"])
        return results

    def add(self, record: Record) -> None:
        if isinstance(record, Notice) and record in self.run.notices:
            return
        self._write(_encode(record))
        self.run.add(record)

    def _write(self, pieces: Iterable[bytes]) -> None:
        try:
            self._file.writelines(pieces)
            self._file.flush()
        except OSError as error:
            raise SaveError(f"cannot write {self.path}: {error.strerror}") from None

    def close(self) -> None:
        with suppress(OSError):  # only the line that has already failed can be left to flush
            self._file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is writing to {path}") from None
    except OSError:
        pass  # some cluster file systems have no locks
