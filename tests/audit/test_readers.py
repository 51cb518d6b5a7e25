import pytest

from ctwm_gym.audit import read_accesses
from ctwm_gym.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "5\n1200\n\n0",
        "Visits in May\ncount\n5.0\n1.2e3\n 0 \n",
        "id,count\n1,5\n2,1200\n3,0\n",
        "Export,,\n,,\nState;Visits\na;5,0\nb;1 200\nc;0\nTotal;1205\n".replace(",,", ";;"),
        'a,5\n"b, c","1,200"\n#tag,0\n',
        ",0\n0,5\n1,1200\n2,0\n",
        "sep=;\nword;n\nx;5\ny;1200\nz;0\n",
        "      5 a\n   1200 b\n      0 c\n",
        'the\t5\n"\t1200\n"\t0\n',
        '" 5\n"so 1200\nend" 0\n',
        '"two\nlines",5\n"""",1200\nc,0\n',
        "#python 5\n#rust 1200\njava 0\n",
        "tag count\n#python 5\n#rust 1200\n#go 0\n",
        "#made by hand\n#word count\na 5\n# b 7\nb 1200 # many\nc 0\n",
        "the\t5\n#\t1200\n##ing\t0\n",
        "#counts\n5\n#7\n1200\n0\n",
        "room 1,5\nroom 2,1200\nroom 3,0\n",
        '{"a": 5, "b": 1200.0, "c": "0"}',
        "[5, 1200, 0]",
        '{"id": "a", "visits": 5}\n{"id": "b", "visits": 1200}\n{"id": "c", "visits": 0}\n',
    ],
)
def test_supported_count_formats(write_file, text):
    assert read_accesses(write_file(text)).tolist() == [5, 1200, 0]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ('"a"\n7\n\n"a"\n', None),
        ('{"step": 0, "state": "a"}\n{"step": 1, "state": 7}\n{"step": 2, "state": "a"}', None),
        ('{"episode_id": 0, "room": "a"}\n{"episode_id": 0, "room": 7}\n{"episode_id": 1, "room": "a"}', None),
        ('{"id": 0, "state": "a"}\n{"id": 1, "state": 7}\n{"id": 2, "state": "a"}', None),
        ('{"reads": ["a", 7], "writes": []}\n{"reads": ["a"], "writes": ["b"]}', "reads"),
    ],
)
def test_access_log_order_is_preserved(write_file, text, column):
    assert read_accesses(write_file(text, ".jsonl"), column=column) == ["a", "7", "a"]


@pytest.mark.parametrize("column", ["WRITES", "3"])
def test_column_is_selected_by_name_or_number(write_file, column):
    assert read_accesses(write_file("id,reads,writes\na,1,2\nb,3,4\n"), column=column).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ("-1\n2\n", ".txt", "line 1: '-1'"),
        ("1\n\n2.5\n", ".txt", "line 3: '2.5'"),
        ("1\n1.200\n", ".txt", "line 2: '1.200' is either fractional"),
        ("a;1,200\nb;3,500\n", ".csv", "line 1: '1,200' is either fractional"),
        ("1\n10000000000000000\n", ".txt", "line 2"),
        ("count\n#DIV/0!\n4\n", ".csv", "line 2: '#DIV/0!'"),
        ("id,count\na,\nb,2\nc,3\n", ".csv", "line 2: 'a,' must have 2"),
        ("a,1,200\nb,2\nc,3\n", ".csv", "line 1: 'a,1,200' must have 2"),
        ("id,reads,writes\na,1,2\n", ".csv", "several possible columns: 'reads', 'writes'"),
        ("1 5\n2 7\n", ".txt", "'column 1', 'column 2'"),
        ("step,state\n1,a\n2,b\n", ".csv", "no column that clearly"),
        ("a\nb\na\n", ".txt", "JSON Lines"),
        ('{"a": 1, "b": -3}', ".json", "id 'b': '-3'"),
        ('{"a": true}', ".json", "id 'a': 'true'"),
        ('{"a": 1, "a": 2}', ".json", "'a' more than once"),
        ('{"a": 1', ".json", "not valid JSON"),
        pytest.param("[" * 100_000, ".json", "nested too deeply", id="deep"),
        ('{"id": 1}\n{"id": ', ".jsonl", "line 2"),
        ('{"state": 1}\n{"name": 2}', ".jsonl", "line 2: missing field 'state'"),
        ('{"step": 0}\n{"step": 1, "state": "a"}', ".jsonl", "line 1: missing field 'state'"),
        ('{"step": 0}\n{"step": 1}', ".jsonl", "no column that clearly"),
        ('{"id": 0, "room": "a"}\n{"id": 1, "room": "a"}', ".jsonl", "'id', 'room'"),
        ('{"state": "a", "visits": 1}\n{"state": "a", "visits": 2}', ".jsonl", "'visits', 'state'"),
        ('{"state": "a", "count": null}\n{"state": "b", "count": 2}', ".jsonl", "line 1: 'null' is not a count"),
        ('a,9\n",8\nb,7\n",5\n', ".csv", "lines 2 to 4 may be one row"),
        ('a,9\n",8\nb,7\nc,5\n', ".csv", "lines 2 to 4 may be one row"),
        ("a 9\n# 8\nb 7\n", ".txt", "line 2: '# 8' may be a comment or a row"),
        ("#a 9\n#b\nc 7\nd 1\n", ".txt", "line 2: '#b' must have 2"),
        ("a 1,200\nb 3,400\n", ".txt", "may separate two columns or be part of a number"),
        ('"a"\nNaN', ".jsonl", r"counts\.jsonl: line 2 is not valid JSON"),
        ("7", ".json", "expected a JSON object"),
        ('{"id": null}', ".jsonl", "line 1: the id is null"),
        ('{"id": "a", "uses": 4}', ".jsonl", "'id', 'uses'"),
    ],
)
def test_invalid_file_error_names_location(write_file, text, suffix, message):
    with pytest.raises(InputError, match=message):
        read_accesses(write_file(text, suffix))


@pytest.mark.parametrize("text", ["", "\ufeff\n", "id,count\n", "# nothing\n", "[]", "{}"])
@pytest.mark.parametrize("suffix", [".csv", ".txt"])
def test_empty_file_is_rejected(write_file, text, suffix):
    with pytest.raises(InputError, match="contains no counts"):
        read_accesses(write_file(text, suffix))


def test_ids_are_unicode_normalized(write_file):
    assert read_accesses(write_file('"caf\u00e9"\n"cafe\u0301"\n', ".jsonl")) == ["caf\u00e9"] * 2


def test_selected_numeric_field_with_unique_ids_is_count(write_file):
    path = write_file('{"id": "a", "uses": 4}\n{"id": "b", "uses": 1}', ".jsonl")
    assert read_accesses(path, column="uses").tolist() == [4, 1]
