"""Embeddings from an OpenAI-compatible server."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from msgspec.structs import replace

from ctwm_gym.decision import Role
from ctwm_gym.llm.client import BaseClient
from ctwm_gym.llm.errors import ErrorCategory, ModelError
from ctwm_gym.llm.request import ModelRequest, ModelResponse
from ctwm_gym.llm.transport import get_field, parse_usage

_BATCH_SIZE = 32  # The lowest default limit among common servers.
_MAX_TEXT_BYTES = 8192  # OpenAI rejects a text of more tokens than this, and a token is at least one byte.
_TIMEOUT = 120.0
_NO_VECTORS = ErrorCategory(ModelError, "returned no embeddings", "Check that this is an embedding model")


class EndpointEmbedder(BaseClient):
    """A function from texts to vectors, for `CTWMMemory(env, embedder=...)`. It pickles without its key.

    Only a text's first 8,192 bytes are sent. In an experiment, its calls are capped, cached and counted.

    Args:
        model: The server's name for the embedding model.
        base_url: Defaults as it does for `ModelClient`.
        api_key: Defaults as it does for `ModelClient`.
        name: Lets a memory keep these vectors on disk, under this name. Use another name for other weights.
    """

    def __init__(
        self, model: str, *, base_url: str | None = None, api_key: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(model, base_url, api_key, _TIMEOUT)
        self._name = name

    @property
    def name(self) -> str | None:
        """The key of these vectors in a memory's disk cache. None in an experiment, which bills each memory."""
        return None if self.resolve_scope().episode else self._name

    def __call__(self, texts: Sequence[str]) -> list[list[float]]:
        """Embed texts.

        Args:
            texts: Any number of texts.

        Returns:
            One vector for each, in order.
        """
        # Servers also reject an empty text.
        inputs = [text.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore") or " " for text in texts]
        return [vector for batch in batched(inputs, _BATCH_SIZE, strict=False) for vector in self._embed_batch(batch)]

    def _embed_batch(self, texts: Sequence[str]) -> list[list[float]]:
        scope = self.resolve_scope()
        dtype = "<f4" if scope.episode else "<f8"  # Servers compute in float32, so the cache stores no more.
        request = ModelRequest(
            path="/embeddings",
            body={"model": self.model, "input": texts, "encoding_format": "float"},
            parse=partial(_parse_embeddings, len(texts), dtype),
            messages=({"role": "user", "content": "\n".join(texts)},),
            max_tokens=0,
            role=Role.EMBEDDER,
            request_id=None,
            cache_key=("embeddings", self.base_url, self.model, texts),
            dry_run_reply=_encode_vectors([[1.0]] * len(texts), dtype),
        )
        try:
            self._send(request, scope)
        finally:  # Vectors are too large for a journal.
            scope.log_calls(replace(call, reply=None) for call in request.calls)
        values = np.frombuffer(b64decode(request.calls[-1].reply or ""), dtype)
        vectors: list[list[float]] = values.reshape(len(texts), -1).tolist()
        return vectors


def _parse_embeddings(text_count: int, dtype: str, body: Any) -> ModelResponse:
    call = replace(parse_usage(body), completion_tokens=0, reasoning_tokens=None)
    try:
        items = body["data"]
        # A server may omit every index, or, as protocol buffers do, only the index 0.
        has_indexes = any(get_field(item, "index") for item in items)
        by_index = {(item.get("index") or 0) if has_indexes else index: item for index, item in enumerate(items)}
        vectors = np.array([by_index[index]["embedding"] for index in range(text_count)], float)
        if len(items) == text_count and vectors.ndim == 2 and vectors.size and np.isfinite(vectors).all():
            return ModelResponse(replace(call, reply=_encode_vectors(vectors, dtype)))
    except AttributeError, LookupError, TypeError, ValueError:
        pass
    return ModelResponse.from_error(_NO_VECTORS, "the response does not have one vector for each text", call)


def _encode_vectors(vectors: Any, dtype: str) -> str:
    return b64encode(np.asarray(vectors, dtype).tobytes()).decode()
