"""Every way of saving a log gives the same episodes, and an error names the line of a malformed one."""

import bz2
import gzip
import json
import lzma
import shutil
import tracemalloc
from compression import zstd

import pytest

from ctwm_gym.envs.logs import LogsEnv, get_split
from ctwm_gym.errors import InputError
from ctwm_gym.io import json_scan
from tests.envs.logs.helpers import encode_lines, make_calls, make_reply, make_result, make_user, play_log, write_log

MESSAGES = [
    make_user("I am Zoë, id zoe_17."),
    make_reply("Which order?"),
    make_user("The last."),
    make_calls({"id": "zoe_17"}),
    make_result("ok"),
]
EXPECTED = ["I am Zoë, id zoe_17.", ("Which order?", (), "The last."), ('get({"id":"zoe_17"})', ("zoe_17",), "ok")]
BARE, WRAPPED = (json.dumps(each, ensure_ascii=False) for each in (MESSAGES, {"messages": MESSAGES}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "episode_count"),
    [
        (BARE, 1),
        (json.dumps(MESSAGES, indent=2), 1),
        (json.dumps({"messages": MESSAGES}, indent=2), 1),
        (f"{BARE}\n{BARE}\n", 2),
        (f"{WRAPPED}\r\n\r\n{BARE}", 2),
        (f"{BARE}\n{WRAPPED}", 2),
        (f"[{BARE},\n{BARE}]", 2),
        (f" [{WRAPPED}, {WRAPPED}]\n", 2),
    ],
    ids=range(8),
)
def test_layouts(tmp_path, monkeypatch, text, episode_count, encoding):
    monkeypatch.setattr(json_scan, "_CHUNK_BYTES", 7)
    assert play_log(write_log(tmp_path, text, encoding)) == [EXPECTED] * episode_count


def test_content_parts_and_legacy_function_calls(tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        make_user([{"type": "text", "text": "I am Zoë, id zoe_17."}, image]),
        make_reply([{"type": "refusal", "refusal": "Which order?"}]),
        make_user("The last."),
        {"role": "assistant", "content": [], "function_call": {"name": "get", "arguments": '{\n  "id": "zoe_17"\n}'}},
        {"role": "function", "name": "get", "content": "ok"},
    ]
    assert play_log(write_log(tmp_path, messages)) == [EXPECTED]


def test_parallel_calls_are_one_step(tmp_path):
    messages = [
        make_user("Go."),
        make_calls({"n": 1}, '{"n": ', content="Looking."),
        make_result({"a": "é"}),
        make_result("two"),
    ]
    action = 'Looking.\nget({"n":1})\nget("{\\"n\\": ")'
    assert play_log(write_log(tmp_path, messages)) == [["Go.", (action, (), '{"a": "é"}\ntwo')]]


def test_an_observation_is_empty_where_the_log_has_none(tmp_path):
    assert play_log(write_log(tmp_path, [make_reply("one"), make_reply("two")])) == [
        ["", ("one", (), ""), ("two", (), "")]
    ]


def test_episodes_are_named_by_id_or_number_and_need_an_action(tmp_path):
    named = {"id": "a", "messages": MESSAGES}
    assert LogsEnv(write_log(tmp_path, [named, [make_user("Hello?")], MESSAGES, named])).log.names == (
        "a",
        "3",
        "a (4)",
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (WRAPPED[:-20], "truncated or malformed"),
        ("hello", "expected a record"),
        ('{"turns": []}', 'under "messages"'),
        ('[{"content": "x"}]', 'message 1: .* with a "role"'),
        ('[{"role": "narrator", "content": "x"}]', "'narrator'"),
        ('[{"role": "user", "text": "x"}]', 'must have "content"'),
        (json.dumps([make_reply([{"type": "tool-use"}])]), "'tool-use'"),
        ('[{"role": "assistant", "tool_calls": [{}]}]', "tool call"),
        ("[" * 100_000, "truncated or malformed"),
    ],
    ids=range(9),
)
def test_a_malformed_episode_is_named_by_its_line(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"line 3.*{cause}"):
        LogsEnv(write_log(tmp_path, f"{WRAPPED}\n\n{line}\n{WRAPPED}\n"))


def test_other_encodings_empty_files_and_missing_files_are_rejected(tmp_path):
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        LogsEnv(write_log(tmp_path, f"{json.dumps(MESSAGES)}\n{BARE}", "cp1252"))
    with pytest.raises(InputError, match="no episode"):
        LogsEnv(write_log(tmp_path, ""))
    with pytest.raises(InputError, match="no log file"):
        LogsEnv(tmp_path / "absent.jsonl")


def test_a_file_that_changes_is_not_misread(tmp_path):
    env = LogsEnv(write_log(tmp_path, BARE))
    path = write_log(tmp_path, f"{WRAPPED}\n{BARE}")
    assert len(play_log(path)) == 2
    with pytest.raises(InputError, match="changed"):
        env.reset()


def test_a_large_file_is_never_in_memory_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(json_scan, "_CHUNK_BYTES", 50_000)
    path = write_log(tmp_path, [[make_user("word " * 4000), make_reply("go")]] * 300)
    tracemalloc.start()
    try:
        LogsEnv(path).reset(seed=299)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_a_log_is_scanned_once(tmp_path, monkeypatch):
    path = write_log(tmp_path, BARE)
    LogsEnv(path)
    monkeypatch.setattr(json_scan, "_JsonReader", None)
    assert play_log(path) == [EXPECTED]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("xz", lzma), ("bz2", bz2), ("zst", zstd)])
def test_compressed_files(tmp_path, suffix, module):
    path = tmp_path / f"log.jsonl.{suffix}"
    path.write_bytes(module.compress(BARE.encode()))
    assert play_log(path) == [EXPECTED]
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match=f"Cannot unpack {path}"):
        LogsEnv(path)


@pytest.mark.parametrize("archive_format", [None, "zip", "tar", "gztar", "zstdtar"])
def test_directories_and_archives(tmp_path, archive_format):
    path = tmp_path / "logs"
    (path / "b").mkdir(parents=True)
    write_log(path, BARE)
    (path / "b" / "old.jsonl.gz").write_bytes(gzip.compress(WRAPPED.encode()))
    (path / "config.json").write_text('{"model": "m"}')
    for name in ("README.md", "._log.json"):
        (path / name).write_text("Not JSON.")
    if archive_format:
        path = shutil.make_archive(tmp_path / "archive", archive_format, path)
    with pytest.warns(UserWarning, match=r"not a log: .*config\.json"):
        assert LogsEnv(path).log.names == ("b/old.jsonl.gz", "log.json")
        assert play_log(path) == [EXPECTED] * 2


@pytest.mark.parametrize("length", [30, BARE.index("ë") + 1], ids=["ascii", "inside-a-character"])
def test_a_truncated_last_line_is_skipped(tmp_path, length):
    path = tmp_path / "log.jsonl"
    path.write_bytes(f"{BARE}\n".encode() + BARE.encode()[:length])
    with pytest.warns(UserWarning, match="incomplete last line: .*line 2"):
        assert play_log(path) == [EXPECTED]


@pytest.mark.parametrize("text", [BARE[:30], f"[{BARE},\n{BARE[:30]}", f"{BARE}\n{BARE[:-1]},]"])
def test_a_truncated_document_or_a_malformed_last_line_is_rejected(tmp_path, text):
    with pytest.raises(InputError, match="truncated"):
        LogsEnv(write_log(tmp_path, text))


def test_the_transcripts_of_one_file_are_separate_episodes(tmp_path):
    events = [
        {"type": "user", "uuid": f"{name}{index}", "parentUuid": f"{name}{index - 1}" if index else None}
        | {"sessionId": "s", "isSidechain": name == "subagent", "message": message}
        for index, message in enumerate(MESSAGES)
        for name in ("main", "subagent")
    ]
    assert play_log(write_log(tmp_path, encode_lines([{"type": "summary"}, *events]))) == [EXPECTED] * 2


def test_one_message_per_line(tmp_path):
    assert play_log(write_log(tmp_path, encode_lines(MESSAGES))) == [EXPECTED]
    interleaved = [message | {"session_id": name} for message in MESSAGES for name in "ab"]
    assert play_log(write_log(tmp_path, encode_lines(interleaved))) == [EXPECTED] * 2
    concatenated = [{"role": "system", "content": "Be brief."}, *MESSAGES] * 2
    assert play_log(write_log(tmp_path, encode_lines(concatenated))) == [EXPECTED] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_requests_that_extend_one_another_are_one_episode(tmp_path, order):
    other = [make_user("Hello."), make_reply("Yes?"), make_user("Bye."), make_reply("Bye.")]
    requests = [
        {"model": "m", "messages": [{"role": "system", "content": f"It is {length}:00."}, *messages[:length]]}
        for length in (1, 3, 5, 5)
        for messages in (MESSAGES, other)
    ]
    episodes = play_log(write_log(tmp_path, encode_lines(requests[::order])))
    assert len(episodes) == 2
    assert EXPECTED in episodes


def test_a_response_completes_its_request_and_a_retry_replaces_it(tmp_path):
    exchanges = [(MESSAGES[:1], MESSAGES[1]), (MESSAGES[:3], make_reply("Eh?")), (MESSAGES[:3], MESSAGES[3])]
    records = [
        {"request": {"messages": messages}, "response": {"choices": [{"message": reply}]}}
        for messages, reply in exchanges
    ]
    assert play_log(write_log(tmp_path, encode_lines(records))) == [[*EXPECTED[:2], (*EXPECTED[2][:2], "")]]


def test_splits_partition_tasks_independently_of_the_rest_of_the_log(tmp_path):
    episodes = [{"id": index, "task": index // 2, "messages": MESSAGES} for index in range(600)]
    path = write_log(tmp_path, episodes)
    tasks = {split: set(LogsEnv(path, split).log.tasks.values()) for split in ("train", "validation", "test")}
    assert sum(map(len, tasks.values())) == 300
    assert [len(split_tasks) / 300 for split_tasks in tasks.values()] == pytest.approx([3 / 6, 1 / 6, 2 / 6], abs=0.06)
    env = LogsEnv(write_log(tmp_path, episodes[:100]), "test")
    assert set(env.log.tasks.values()) == {task for task in tasks["test"] if int(task) < 50}
    env.reset()
    assert get_split(env.task) == "test"
    with pytest.raises(InputError, match=r"no episode .* in split='test'"):
        env.reset(options={"episode": 2 * int(min(tasks["train"], key=int))})


def test_the_task_falls_back_to_the_opening_message_or_a_pattern(tmp_path):
    openings = {"t1-0": "Hi.", "t1-1": "Hello.", "t2-0": "Hi."}
    path = write_log(
        tmp_path, [{"id": name, "messages": [make_user(text), make_reply(name)]} for name, text in openings.items()]
    )
    first, second, third = LogsEnv(path).log.tasks.values()
    assert first == third != second
    assert list(LogsEnv(path, task_pattern=r"t\d+").log.tasks.values()) == ["t1", "t1", "t2"]


@pytest.mark.parametrize(
    "options", [{"split": "dev"}, {"task_pattern": "("}, {"task_pattern": "x"}, {"dataset": "other"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(InputError, match=next(iter(options))):
        LogsEnv(**options)


def test_real_native_logs(real_data):
    env = LogsEnv(real_data / "logs" / "native.tar.xz")
    assert [len(env.read_episode(name).steps) for name in env.log.names] == [2, 2, 30, 2, 30, 2]
