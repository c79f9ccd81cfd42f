"""A GGUF model's properties, read from its header."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, LlamaFileType, TokenType

from tokenpace.engines.context import context_tokens
from tokenpace.engines.llama_cpp import header
from tokenpace.engines.shape import Dimensions, shape_of
from tokenpace.engines.tokens import vocabulary_digest
from tokenpace.errors import InputError
from tokenpace.prompts.synthetic import Vocabulary
from tokenpace.records import ModelShape

# One layer in so many attends to everything. llama.cpp has these in its code, and not in the file.
_FULL_LAYER_EVERY = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "gemma3": 6}


class Model:
    """A GGUF model, in one file or split over several."""

    def __init__(self, files: Sequence[Path]) -> None:
        headers = [header.read(file) for file in files]
        self._metadata = headers[0].metadata
        self._architecture = self._metadata.get("general.architecture")
        if not self._metadata.get("tokenizer.ggml.tokens") or not self._own("context_length"):
            raise InputError(f"{files[0]} does not hold a language model")
        self.context_tokens = self._scaled_context()
        self.template: str | None = self._metadata.get("tokenizer.chat_template")
        self._tensors = [tensor for one in headers for tensor in one.tensors or ()]
        is_sized = all(one.tensors is not None for one in headers)
        self.weights_bytes = sum(tensor.stored_bytes for tensor in self._tensors) if is_sized else None

    def _own(self, key: str) -> Any:
        """Return a metadata value under this model's architecture, such as `llama.block_count`."""
        return self._metadata.get(f"{self._architecture}.{key}")

    def _scaled_context(self) -> int:
        """Return the context with what rope scaling adds, if the file says which length was scaled."""
        stated, original = self._own("context_length"), self._own("rope.scaling.original_context_length")
        rope = {name: self._own(f"rope.scaling.{name}") for name in ("type", "factor")}
        config = {"model_type": self._architecture, "max_position_embeddings": stated, "rope_scaling": rope}
        return int((original and context_tokens(config | {"original_max_position_embeddings": original})) or stated)

    def context_flags(self) -> list[str]:
        """Return the flags that keep llama-server from capping a slot at the length from before rope scaling."""
        override = ["--override-kv", f"{self._architecture}.context_length=int:{self.context_tokens}"]
        return override if self.context_tokens > self._own("context_length") else []

    def has_recurrent_state(self) -> bool:
        """Return whether some of its layers keep a state in place of a cache, as Mamba's and linear attention's do."""
        return any(part in key for key in self._metadata for part in (".ssm.", ".shortconv.", ".wkv.", ".kda."))

    def quantization(self) -> str:
        """Return the file's type as llama.cpp names it, such as Q4_K_M."""
        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        return names.get(self._metadata.get("general.file_type", -1)) or "unknown"

    def vocabulary(self) -> tuple[Vocabulary, str]:
        """Return the tokens that synthetic prompts may draw on, and a digest of the vocabulary."""
        tokens = self._metadata["tokenizer.ggml.tokens"]
        kinds = self._metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
        size = max(token for token, kind in enumerate(kinds) if kind != TokenType.UNUSED) + 1  # The rest is padding.
        special = {token for token in range(size) if kinds[token] not in (TokenType.NORMAL, TokenType.BYTE)}
        special |= {token for key, token in self._metadata.items() if key.endswith("_token_id")}
        return Vocabulary(size, frozenset(special)), vocabulary_digest({word: n for n, word in enumerate(tokens)})

    def shape(self, kv_type: str) -> ModelShape | str:
        """Return the model's shape with a cache of this type, or why it is unknown."""
        if self.weights_bytes is None:
            return "the size of its tensors' type is unknown: upgrade the gguf package"
        block_elements, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kv_type.upper()]]
        return shape_of(self._dimensions(), self._tensors, block_bytes / block_elements)

    def _dimensions(self) -> Dimensions | str:
        hidden, heads, layers = map(self._own, ("embedding_length", "attention.head_count", "block_count"))
        kv_heads = self._own("attention.head_count_kv") or heads
        if not all(type(size) is int and size for size in (hidden, heads, kv_heads, layers)):
            return "its layers are not all alike"
        window, period = self._own("attention.sliding_window"), _FULL_LAYER_EVERY.get(self._architecture or "")
        if window and not period:
            return "its file does not say which layers have a sliding window"
        return Dimensions(
            hidden,
            heads,
            kv_heads,
            self._own("attention.key_length") or hidden // heads,
            [window if period and (layer + 1) % period else None for layer in range(layers)],
            self._own("expert_count") or 0,
            self._own("expert_used_count") or 0,
        )
