"""The candidates that tune finds by itself, from the installed engines, the device and the model's files.

Each way of holding the weights is a candidate. On it build the same weights with one option changed or with fewer
threads, and on those two, the weights with both. The race tries a candidate only if those that it builds on did well.
"""

import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from shutil import which
from typing import Any

from tokenpace import engines, environment
from tokenpace.engines.dtypes import named_dtype
from tokenpace.engines.llama_cpp.cores import performance_cores
from tokenpace.engines.llama_cpp.levels import QUANTIZER, Level, levels_below, quantizer
from tokenpace.errors import InputError
from tokenpace.meters.cpu import threads_for
from tokenpace.plan.values import pair_texts
from tokenpace.records import Case, Settings
from tokenpace.tuning.options import LeftOut

_CORES_FOR_A_QUARTER = 8
_LLAMA_CPP_STEP = 512


@dataclass
class SearchSpace:
    """The candidates by name, in the order to try them. The first is the baseline."""

    fixed: Settings  # what the user gave, which no candidate changes
    settings: dict[str, Settings] = field(default_factory=dict)
    builds_on: dict[str, list[str]] = field(default_factory=dict)
    levels: list[Level] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    def add(self, name: str, settings: Settings, builds_on: Sequence[str] = ()) -> None:
        self.settings[name] = settings
        if parents := [parent for parent in builds_on if parent in self.settings]:
            self.builds_on[name] = parents

    def allowed(self, choices: Sequence[Settings]) -> list[Settings]:
        """Those of these choices that change nothing that the user fixed."""
        return [choice for choice in choices if not choice.keys() & self.fixed.keys()]

    def add_options(self, roots: Sequence[str], options: Sequence[Settings], threads: Sequence[int]) -> None:
        """Add what builds on these candidates: each option, each lower count of threads, and each pair of the two."""
        counts = self.allowed([{"threads": count} for count in threads])
        for root in roots:
            own, previous = self.settings[root], root
            for count in counts:
                self.add(name := _name(root, count), own | count, [previous])
                previous = name
            for option in self.allowed(options):
                self.add(_name(root, option), own | option, [root])
            for count, option in product(counts[:1], self.allowed(options)):
                self.add(_name(root, option | count), own | option | count, [_name(root, option), _name(root, count)])


def search_space(
    baseline: Settings, fixed: Settings, case: Case, folder: Path, progress: engines.Progress
) -> SearchSpace:
    """Find the candidates for a model. `baseline` holds all the settings that `tokenpace run` would give it."""
    space, engine = SearchSpace(fixed), baseline["engine"]
    if engine == "llama.cpp":
        _add_llama_cpp(space, baseline, case, folder, progress)
    elif engine == "mlx":
        _add_mlx(space, _config(baseline), case, {})
    elif engine == "transformers":
        _add_transformers(space, config := _config(baseline), _device(fixed))
        if "engine" not in fixed and not engines.named("mlx").missing():
            if "setup" in fixed:
                space.left_out.append(LeftOut("engine=mlx", "setup= was written for transformers"))
            else:
                _add_mlx(space, config, case, {"engine": "mlx"})
    else:
        raise InputError(f"tune knows no candidates for the {engine} engine: give them with --vary or --variant")
    return space


def _name(start: str, settings: Settings) -> str:
    return " ".join([start, *pair_texts(settings)]).strip()


def _config(settings: Settings) -> dict[str, Any]:
    from tokenpace.engines.downloads import model_config  # --help must not wait for huggingface_hub.

    path = model_config(settings)
    with suppress(ValueError):  # Loading the baseline will say what is wrong with it.
        if isinstance(config := json.loads(path.read_bytes()), dict):
            return config
    return {}


def _device(fixed: Settings) -> str:
    """The kind of device that the model will most likely go on, told without importing an engine's libraries."""
    asked = str(fixed.get("device", "auto"))
    if asked != "auto":
        return asked if asked in ("cpu", "mps") else "cuda"
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "mps"
    return "cuda" if environment.nvidia_smi("gpu", "name") or Path("/dev/kfd").exists() else "cpu"


def _fewer_threads(cores: int) -> list[int]:
    """Return half of the default number of threads, and on a large machine half of that again."""
    first = threads_for(cores) // 2
    if 2 * first >= _CORES_FOR_A_QUARTER:
        return [first, first // 2]
    return [first] if first else []


def _dtype(space: SearchSpace, config: dict[str, Any]) -> str:
    asked = str(space.fixed.get("dtype", "auto"))
    return (named_dtype(config) or asked) if asked == "auto" else asked


def _add_transformers(space: SearchSpace, config: dict[str, Any], device: str) -> None:
    own, is_quantized = _dtype(space, config), bool(config.get("quantization_config"))
    space.add(f"dtype={own}", {})
    dtypes = ["float32", "bfloat16", "float16"] if device == "cpu" else ["bfloat16", "float16"]
    other_dtypes = space.allowed([{"dtype": dtype} for dtype in dtypes if dtype != own and not is_quantized])
    schemes = [] if is_quantized else _torchao_schemes(space, device, own)
    for weights in (*other_dtypes, *schemes):
        space.add(_name("", weights), weights)

    options: list[Settings] = [{"attention": "eager"}, {"kv_cache": "static"}]
    compiling = {"compile": True}
    if device == "cuda":
        flash = [{"attention": "flash_attention_2"}] if find_spec("flash_attn") else []
        options = [compiling, *flash, *options]
    elif device == "cpu" and which("c++"):  # It compiles for a CPU through C++.
        options.append(compiling)
    threads = _fewer_threads(environment.physical_cores()) if device == "cpu" else []
    space.add_options(list(space.settings), options, threads)
    # torchao's int8 is slow until it is compiled, so it must not have to do well first.
    for scheme in (scheme for scheme in schemes if scheme["quantization"] == "int8"):
        space.builds_on.pop(_name("", scheme | compiling), None)


def _torchao_schemes(space: SearchSpace, device: str, dtype: str) -> list[Settings]:
    schemes: list[Settings] = [{"quantization": "int8"}, {"quantization": "int8", "quantize_activations": True}]
    schemes = space.allowed([{"quantization": "int4"}, *schemes] if device == "cuda" else schemes)
    if device == "cpu" and dtype in environment.emulated_dtypes() and "dtype" not in space.fixed:
        schemes = [scheme | {"dtype": "float32"} for scheme in schemes]  # The rest of the model stays in that.
    if schemes and not find_spec("torchao"):
        space.left_out.append(LeftOut("quantization=int8", "it needs torchao, which the `quantize` extra installs"))
        return []
    return schemes


def _add_mlx(space: SearchSpace, config: dict[str, Any], case: Case, engine: Settings) -> None:
    """Add MLX's candidates. `engine` is what sets them apart from a baseline on another engine."""
    space.add(plain := _name("", engine) or f"dtype={_dtype(space, config)}", engine)
    is_quantized = config.get("quantization") or config.get("quantization_config")
    schemes = [] if is_quantized else [{"quantization": scheme} for scheme in ("int8", "int4", "int6")]
    halves = [] if _dtype(space, config) == "float16" else [{"dtype": "float16"}]
    # Beside another engine, and with no Metal, MLX is so much slower that one candidate is enough to show it.
    builds_on = [plain] if engine and _device(space.fixed) != "mps" else []
    roots = [plain]
    for weights in space.allowed([*schemes, *halves]):
        space.add(name := _name("", engine | weights), engine | weights, builds_on)
        roots += [] if builds_on else [name]
    space.add_options(roots, [{"kv_cache": "int8"}] if case.batch_size == 1 else [], [])


def _add_llama_cpp(
    space: SearchSpace, baseline: Settings, case: Case, folder: Path, progress: engines.Progress
) -> None:
    from tokenpace.engines.llama_cpp import files, model  # These import gguf and huggingface_hub.

    parts = files.find(baseline, progress)
    quantization = model.Model(parts).quantization()
    space.add(f"quantization={quantization}", {})
    levels = levels_below(parts[0], quantization, folder)
    if levels and not quantizer(baseline):
        space.left_out.append(LeftOut("lower levels of quantization", f"there is no {QUANTIZER} on PATH"))
    else:
        space.levels = levels
    for level in space.levels:
        space.add(f"quantization={level.name}", {"model": level.path})

    options: list[Settings] = [{"server_args": "-fa off"}, {"kv_cache": "q8_0"}]
    if (case.prompt_tokens or 0) * (case.batch_size or 1) > _LLAMA_CPP_STEP:
        options.append({"prefill_step_size": 4 * _LLAMA_CPP_STEP})
    threads = _fewer_threads(performance_cores()) if _device(space.fixed) == "cpu" else []
    space.add_options(list(space.settings), options, threads)
