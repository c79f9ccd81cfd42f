"""--quality takes a file or nothing, wherever it stands."""

import os
from pathlib import Path

import pytest

from tokenpace.cli import measuring


@pytest.mark.parametrize(
    ("words", "model", "quality"),
    [
        ("org/Model-0.5B --quality", "org/Model-0.5B", "built-in"),
        ("--quality org/Model-0.5B", "org/Model-0.5B", "built-in"),
        ("--quality q8.gguf", "q8.gguf", "built-in"),
        ("--quality . -n 2", ".", "built-in"),
        ("--quality -n 2 m", "m", "built-in"),
        ("--quality built-in m", "m", "built-in"),
        ("--quality absent.jsonl.gz m", "m", "absent.jsonl.gz"),
        ("m --quality NOTES", "m", "NOTES"),
        ("m --quality=odd.name", "m", "odd.name"),
        ("--quality pipe", None, "pipe"),
        ("--vary model=a.gguf,b.gguf --quality wiki.test.raw", None, "wiki.test.raw"),
        ("--quality wiki.test.raw --vary=model=a,b", None, "wiki.test.raw"),
        ("--vary threads=1,2 --quality gpt2", "gpt2", "built-in"),
    ],
)
def test_the_word_after_quality_is_its_file_or_the_model(typed, monkeypatch, words, model, quality):
    Path("NOTES").touch()
    Path("q8.gguf").touch()
    os.mkfifo("pipe")
    calls = []
    monkeypatch.setattr(measuring, "_measure", lambda _, subject, **given: calls.append((subject, given["quality"])))
    typed("run", *words.split())
    assert calls == [(model, quality)]
