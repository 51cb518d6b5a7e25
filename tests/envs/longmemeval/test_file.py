import json
import tracemalloc

import gymnasium as gym
import pytest

from ctwm_gym.envs.longmemeval import QuestionFile
from ctwm_gym.errors import InputError
from ctwm_gym.io import json_scan
from tests.envs.longmemeval.sample import make_questions, write_questions

RAW = json.dumps(make_questions(), ensure_ascii=False, indent=1)


def read_all_questions(path):
    file = QuestionFile(path)
    return [file[name] for name in file.ids()]


@pytest.mark.parametrize(
    "data",
    [
        RAW.encode(),
        RAW.encode("utf-8-sig"),
        RAW.encode("utf-16"),
        RAW.replace("\n", "\r\n").encode(),
        "\n\n".join(json.dumps(record, ensure_ascii=False) for record in make_questions()).encode(),
        RAW.replace('"user"', '"User"').replace('"answer": 3,', '"answer": 3.0,').encode(),
        RAW.replace("2023/", "2023-").replace("-04/", "-04-").replace("true", '"true"').encode(),
    ],
    ids=["utf-8", "bom", "utf-16", "crlf", "json-lines", "case-and-float", "dates-and-quoted-flags"],
)
def test_file_encoding_does_not_matter(path, data, monkeypatch):
    expected = read_all_questions(path)
    monkeypatch.setattr(json_scan, "_CHUNK_BYTES", 701)
    other = path.with_name("other.json")
    other.write_bytes(data)
    assert read_all_questions(other) == expected


def corrupt_record(**fields):
    return lambda record: record.update(fields)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda record: record.pop("question"), "`question`"),
        (corrupt_record(answer=None), "answer"),
        (corrupt_record(question_date="03/04/2023"), "question_date"),
        (corrupt_record(haystack_dates=[]), "haystack_dates"),
        (lambda record: record["haystack_dates"].__setitem__(2, "2023/02/30"), r"haystack_dates\[2\]"),
        (lambda record: record["haystack_sessions"][1][0].update(content=7), r"haystack_sessions\[1\]\[0\].content"),
    ],
)
def test_malformed_record_is_reported_early_and_isolated(tmp_path, change, field):
    records = make_questions()
    change(records[2])
    env = gym.make("CTWM-LongMemEval-v0", path=write_questions(tmp_path, records)).unwrapped
    for use in (env.episodes, lambda: env.reset(options={"question_id": "locker"})):
        with pytest.raises(InputError, match=f"question locker: .*{field}"):
            use()
    assert env.reset(options={"question_id": "repair"})[0].startswith("Conversation of")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no questions"),
        (RAW[: RAW.index('"locker"') + 200], r"line \d+: the JSON is truncated"),
        (RAW[:-1], "truncated"),
        ("<html>", "expected a record"),
        ('[{"a": ' + "[" * 100_000, "truncated or malformed"),
        ("[[1]]", "question number 1: Expected `object`"),
        (json.dumps(make_questions()[:1] * 2), "ferret.*used twice"),
    ],
    ids=["empty", "cut", "unclosed", "page", "deep", "list", "twice"],
)
def test_invalid_file_is_rejected(path, text, message):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_all_questions(path)


def test_missing_file_error_names_the_download_command(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGMEMEVAL_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"longmemeval_s_cleaned\.json.*ctwm-gym data longmemeval"):
        gym.make("CTWM-LongMemEval-v0")


def test_oversized_record_is_rejected(path, monkeypatch):
    monkeypatch.setattr(json_scan, "_CHUNK_BYTES", 100)
    monkeypatch.setattr(json_scan, "MAX_RECORD_CHARACTERS", 500)
    with pytest.raises(InputError, match="limit of 500 characters"):
        QuestionFile(path)


def test_the_index_is_reused_until_the_file_changes(path, monkeypatch):
    first = QuestionFile(path)
    with monkeypatch.context() as patch:
        patch.delattr("ctwm_gym.envs.longmemeval.dataset.scan_json")
        assert QuestionFile(path).ids() == first.ids()
    write_questions(path.parent, make_questions()[1:])
    assert QuestionFile(path).ids() == first.ids()[1:]
    with pytest.raises(InputError, match="changed while it was in use"):
        first["kites"]


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json_scan, "_CHUNK_BYTES", 50_000)
    record = make_questions()[0] | {"padding": "x" * 20_000}
    path = write_questions(tmp_path, [record | {"question_id": str(n)} for n in range(200)])
    tracemalloc.start()
    QuestionFile(path)["199"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
