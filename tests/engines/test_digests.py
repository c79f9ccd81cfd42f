"""Telling that a model's files have changed, so that a resumed run does not merge the trials of two models."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import scripted
from safetensors.torch import save_file

from tokenpace import InputError
from tokenpace.engines.digests import file_digest, model_digests
from tokenpace.records import Loaded


@pytest.fixture
def folder():
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("model/tokenizer.json").write_text("{}")
    save_file({"a": torch.zeros(8)}, "model/model.safetensors")
    return Path("model")


def test_a_resume_is_refused_once_the_weights_have_changed_and_not_after_a_copy(folder):
    def run(**options):
        return scripted({"model": "model"}, output="run.jsonl", **options)

    run()
    shutil.copytree(folder.rename("moved"), folder, copy_function=shutil.copy)
    (folder / "notes.txt").write_text("faster")
    (folder / "tokenpace.json").write_text("{}")
    assert run(resume=True, num_trials=4).rows[0]["trials"] == 4

    before, times = Path("run.jsonl").read_bytes(), (folder / "model.safetensors").stat()
    save_file({"a": torch.ones(8)}, "model/model.safetensors")
    os.utime("model/model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(InputError, match=r"model/model\.safetensors was \w+, now \w+$"):
        run(resume=True, num_trials=5)
    assert Path("run.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("model", "config.json"),
        ("model", "generation_config.json"),
        ("tokenizer", "tokenizer.json"),
        ("tokenizer", "chat_template.jinja"),
        ("adapter", "adapter_model.bin"),
        ("draft_model", "model.safetensors"),
    ],
)
def test_a_file_that_changes_or_appears_is_named(folder, key, name):
    before = Loaded({}, model_digests=model_digests({key: str(folder)}))
    (folder / name).write_text("other")
    now = Loaded({}, model_digests=model_digests({key: str(folder)}))
    assert now.changes_from(before).startswith(f"{key}/{name} was ") and ";" not in now.changes_from(before)
    assert not now.changes_from(Loaded({}))  # A file from before there were digests.


def test_every_part_of_a_gguf_model_counts():
    first, second = (Path(f"m-0000{n}-of-00002.gguf") for n in (1, 2))
    first.write_text("a")
    second.write_text("b")
    before = model_digests({"model": str(first)})
    second.write_text("c")
    assert before != model_digests({"model": str(first)})


def test_a_small_tensor_in_a_large_file_counts():
    digests = set()
    for value in (1.0, 2.0):
        save_file(
            {"a": torch.zeros(10_000_001), "b": torch.tensor([value]), "c": torch.zeros(20_000_000)}, "m.safetensors"
        )
        digests.add(file_digest(Path("m.safetensors")))
    assert len(digests) == 2
