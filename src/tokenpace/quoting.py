"""Quoting for the commands that a report offers to be pasted."""

import shlex


def for_shell(word: str) -> str:
    """Quote a word. Line breaks and control characters are spelled out, so that they survive being shown and copied."""
    if word.isprintable():
        return shlex.quote(word)

    def spelled(letter: str) -> str:
        is_plain = letter.isprintable() and letter not in "\\'"
        return letter if is_plain else "".join(f"\\x{byte:02x}" for byte in letter.encode(errors="surrogateescape"))

    return f"$'{''.join(map(spelled, word))}'"
