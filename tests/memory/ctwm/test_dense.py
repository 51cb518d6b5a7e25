import json
import os
import pickle
from http.server import BaseHTTPRequestHandler

import numpy as np
import pytest

from ctwm_gym.agents import EndpointEmbedder, ModelError
from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.io.files import get_cache_directory
from ctwm_gym.memory.embeddings.cache import CachedEmbedder
from tests.loopback import serve_handler
from tests.memory.ctwm.test_conversation import get_ranked_texts, recall_question, store_sessions
from tests.model_server import ModelServer

TELESCOPE = {"2023-04-01T10:00": ["Hello.", "Hi.", "My telescope came in the post."]}
STARGAZING = "What do I have for stargazing?"


def embed_text(text):
    return [1.0, 0.0] if "telescope" in text or "stargazing" in text else [0.0, 3.0]


class RecordingEmbedder:
    def __init__(self, name):
        self.name, self.texts = name, []

    def __call__(self, texts):
        self.texts += texts
        return [embed_text(text) for text in texts]


class EmbeddingsHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        data = [{"index": n, "embedding": embed_text(text)} for n, text in enumerate(request["input"])]
        status, body = {
            "good": (200, {"data": data[::-1]}),
            "short": (200, {"data": data[1:]}),
            "locked": (401, {"error": {"message": f"bad key {self.headers['Authorization']}"}}),
        }[request["model"]]
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def test_embeddings_match_without_shared_terms():
    assert "telescope" not in get_ranked_texts(store_sessions(TELESCOPE), STARGAZING)[0]
    assert "telescope" in get_ranked_texts(store_sessions(TELESCOPE, embedder=RecordingEmbedder("a")), STARGAZING)[0]


def test_a_text_is_embedded_once_for_each_model():
    first, again, other = RecordingEmbedder("a"), RecordingEmbedder("a"), RecordingEmbedder("b")
    recalls = [recall_question(store_sessions(TELESCOPE, embedder=each), STARGAZING) for each in (first, again, other)]
    assert recalls[0] == recalls[1] == recalls[2]
    assert len(first.texts) == len(set(first.texts)) > 0
    assert (again.texts, other.texts) == ([], first.texts)


def test_unnamed_embedder_gets_only_top_sentences_once_per_episode():
    embedder = RecordingEmbedder(None)
    policy = store_sessions({"2023-04-01T10:00": [f"I counted {n} stars." for n in range(900)]}, embedder=embedder)
    recall_question(policy, "How many stars?")
    assert len(embedder.texts) <= 201
    recall_question(policy, "How many stars did I count?")
    assert len(embedder.texts) == len(set(embedder.texts))


def test_functions_without_a_name_never_share_vectors():
    assert CachedEmbedder(lambda texts: [[2, 0]])(["a"]).tolist() == [[1, 0]]
    assert CachedEmbedder(lambda texts: [[0, 2]])(["a"]).tolist() == [[0, 1]]


@pytest.mark.parametrize("reply", [[[1.0]], [[1.0], [np.nan]], [[1.0], [1.0, 2.0]], None])
def test_invalid_vectors_are_rejected(reply):
    with pytest.raises(InputError, match="one vector of finite numbers"):
        CachedEmbedder(lambda texts: reply)(["a", "b"])


def test_corrupt_cache_error_names_the_file():
    CachedEmbedder(RecordingEmbedder("a"))(["a"])
    (file,) = get_cache_directory("embeddings").iterdir()
    file.write_bytes(b"junk" * 100)
    with pytest.raises(CTWMError, match=f"{file.name}.*Delete it"):
        CachedEmbedder(RecordingEmbedder("a"))(["a"])


def test_endpoint_preserves_order_and_does_not_leak_its_key():
    with serve_handler(EmbeddingsHandler) as url:
        embedder = EndpointEmbedder("good", base_url=url, api_key="a-secret-key")
        sentences = ["a telescope", *"abcdefg" * 10]
        assert embedder(sentences) == [embed_text(text) for text in sentences]
        assert "telescope" in get_ranked_texts(store_sessions(TELESCOPE, embedder=embedder), STARGAZING)[0]
        assert b"a-secret-key" not in pickle.dumps(embedder)
        for model, message in (("short", "one vector for each"), ("locked", "401")):
            with pytest.raises(ModelError, match=message) as caught:
                EndpointEmbedder(model, base_url=url, api_key="a-secret-key")(["a", "b"])
            assert "a-secret-key" not in str(caught.value)


def test_an_endpoint_gets_no_text_that_openai_rejects():
    with ModelServer("") as server, pytest.raises(ModelError, match="404"):
        EndpointEmbedder("good", base_url=server.base_url)(["", "語" * 9000, "kite"])
    assert server.requests[0]["input"] == [" ", "語" * 2730, "kite"]


def test_onnx_model_loads_from_a_directory(tmp_path):
    """onnxruntime's own example, a sigmoid, is a valid model but no embedder."""
    datasets = pytest.importorskip("onnxruntime.datasets")
    with pytest.raises(InputError, match=r"tokenizer\.json was not found"):
        CachedEmbedder(tmp_path)
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (tmp_path / "model.onnx").symlink_to(datasets.get_example("sigmoid.onnx"))
    with pytest.raises(InputError, match=r"Cannot load the embedder .*inputs"):
        CachedEmbedder(tmp_path)


@pytest.mark.skipif(not os.environ.get("CTWM_GYM_TEST_EMBEDDER"), reason="set CTWM_GYM_TEST_EMBEDDER to an ONNX model")
def test_real_model_matches_without_shared_terms():
    policy = pickle.loads(pickle.dumps(store_sessions(TELESCOPE, embedder=os.environ["CTWM_GYM_TEST_EMBEDDER"])))
    assert "telescope" in get_ranked_texts(policy, STARGAZING)[0]
