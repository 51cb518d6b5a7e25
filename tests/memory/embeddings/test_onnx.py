"""Tiny ONNX models, in which the vector of the token with id n is the n-th unit vector."""

import json

import numpy as np
import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.memory.embeddings.cache import CachedEmbedder
from ctwm_gym.memory.embeddings.onnx import OnnxEmbedder

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
WORDS = ["?", "cat", "dog", "query", "passage"]
STAGES = [{"type": f"sentence_transformers.models.{name}", "path": f"1_{name}"} for name in ("Transformer", "Pooling")]


def make_model(directory, files=(), *, scale=1.0, external=None, pooled=False):
    helper, kinds = onnx.helper, onnx.TensorProto
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])]
    outputs = ["last_hidden_state"]
    if pooled:
        nodes.append(helper.make_node("ReduceMax", outputs, ["sentence_embedding"], axes=[1], keepdims=0))
        outputs.append("sentence_embedding")
    graph = helper.make_graph(
        nodes,
        "embedder",
        [helper.make_tensor_value_info("input_ids", kinds.INT64, [1, None])],
        [helper.make_tensor_value_info(name, kinds.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(scale * np.eye(len(WORDS), dtype="f4"), "table")],
    )
    (directory / "onnx").mkdir(parents=True)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    onnx.save(
        model, directory / "onnx/model.onnx", save_as_external_data=bool(external), location=external, size_threshold=0
    )
    vocabulary = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": vocabulary, "pre_tokenizer": {"type": "Whitespace"}}
    for name, content in {"tokenizer.json": tokenizer, **dict(files)}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake Hub. Like the real client, it puts only the requested files in one directory."""
    from huggingface_hub.errors import EntryNotFoundError

    def download(name, file):
        source, target = tmp_path / "hub" / name / file, tmp_path / "fetched" / name / file
        if not source.exists():
            raise EntryNotFoundError(file)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
        return str(target)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return tmp_path / "hub"


def embed_cat_and_dog(source):
    return OnnxEmbedder(source)(["cat cat cat dog"])[0][1:3].tolist()


@pytest.mark.parametrize(
    ("settings", "vector"),
    [
        (None, [0.75, 0.25]),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [1, 0]),
        ({"pooling_mode_max_tokens": True}, [1, 1]),
        ({"pooling_mode_lasttoken": True}, [0, 1]),
        ({"pooling_mode_weightedmean_tokens": True}, [0.6, 0.4]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [1.5, 0.5]),
        ({"pooling_mode": "cls"}, [1, 0]),
    ],
)
def test_pooling_follows_the_configuration(tmp_path, settings, vector):
    files = {"modules.json": STAGES, "1_Pooling/config.json": settings} if settings else {}
    assert embed_cat_and_dog(make_model(tmp_path, files)) == pytest.approx(vector)


def test_export_uses_its_original_models_pooling_or_is_rejected(tmp_path, hub):
    make_model(hub / "lab/encoder", {"modules.json": STAGES, "1_Pooling/config.json": {"pooling_mode": "cls"}})
    assert embed_cat_and_dog(make_model(tmp_path / "a", {"config.json": {"_name_or_path": "lab/encoder"}})) == [1, 0]
    with pytest.raises(InputError, match="does not say how it pools, and lab/gone"):
        OnnxEmbedder(make_model(tmp_path / "b", {"config.json": {"_name_or_path": "lab/gone"}}))


@pytest.mark.parametrize(
    "files",
    [
        {"config_sentence_transformers.json": {"prompts": {"query": "query: ", "passage": "passage: "}}},
        {"README.md": 'Start each text with "query: " or "passage: ".'},
    ],
)
def test_a_question_and_a_sentence_get_their_own_prefixes(tmp_path, files):
    # Each text has three tokens, of which "cat" and the colon are shared.
    assert CachedEmbedder(make_model(tmp_path, files)).compute_cosines("cat", ["cat"]) == pytest.approx(
        [2 / 3], abs=0.01
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": [*STAGES, {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]}, "Dense"),
        ({"1_Pooling/config.json": {"pooling_mode": "attention"}}, "attention"),
        ({"config_sentence_transformers.json": {"prompts": {"web_search": "Find: "}}}, "web_search"),
        (
            {
                "1_Pooling/config.json": {"include_prompt": False},
                "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
            },
            "out of the pooling",
        ),
    ],
)
def test_unsupported_configuration_is_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        OnnxEmbedder(make_model(tmp_path, files))


def test_pooled_output_is_used_unchanged(tmp_path):
    files = {"modules.json": [*STAGES, {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]}
    assert embed_cat_and_dog(make_model(tmp_path, files, pooled=True)) == [1, 1]


def test_external_weights_are_downloaded_and_fingerprinted(hub):
    for name, scale in (("one", 1), ("two", 2)):
        make_model(hub / "lab" / name, scale=scale, external="weights.bin")
    assert (embed_cat_and_dog("lab/one"), embed_cat_and_dog("lab/two")) == ([0.75, 0.25], [1.5, 0.5])
    assert OnnxEmbedder("lab/one").name != OnnxEmbedder("lab/two").name


def test_missing_external_weights_are_named(tmp_path):
    (make_model(tmp_path, external="weights.bin") / "onnx/weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin was not found"):
        OnnxEmbedder(tmp_path)


def test_hub_outage_does_not_change_pooling(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, revision = tmp_path / "models--lab--partly-cached", "0" * 40
    files = {"modules.json": STAGES, "1_Pooling/config.json": {"pooling_mode": "cls"}}
    snapshot = make_model(repository / "snapshots" / revision, files)
    absent = ["onnx/model_quantized.onnx", "model_quantized.onnx", "README.md"]
    absent += ["sentence_bert_config.json", "config_sentence_transformers.json"]
    for path in [repository / "refs/main", *(repository / ".no_exist" / revision / name for name in absent)]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(revision)

    (snapshot / "1_Pooling").rename(tmp_path / "uncached")
    with pytest.raises(InputError, match=r"unreachable, and lab/partly-cached/1_Pooling/config\.json is not cached"):
        OnnxEmbedder("lab/partly-cached")
    (tmp_path / "uncached").rename(snapshot / "1_Pooling")
    assert embed_cat_and_dog("lab/partly-cached") == [1, 0]


def test_plain_404_of_a_mirror_means_that_a_file_is_absent(tmp_path, monkeypatch):
    import httpx2
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    model = make_model(tmp_path / "model", {"modules.json": STAGES, "1_Pooling/config.json": {"pooling_mode": "cls"}})

    def download(model_name, file_name):
        if (model / file_name).is_file():
            return model / file_name
        response = httpx2.Response(404, request=httpx2.Request("HEAD", "http://127.0.0.1/"))
        raise LocalEntryNotFoundError(file_name) from HfHubHTTPError(file_name, response=response)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert embed_cat_and_dog("lab/mirrored") == [1, 0]
