import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.io.tables import open_text, parse_rows, read_text, split_titles


def read_rows(path):
    with open_text(path) as file:
        return list(parse_rows(file))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|", "  "])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_are_independent_of_encoding_separator_and_newline(write_file, encoding, separator, end):
    lines = [
        '# a comment, with "one quote',
        f"café{separator}Zürich",
        "",
        separator,
        f'"a b"{separator}c{separator}',
    ]
    rows = read_rows(write_file(end.join(lines), encoding=encoding))
    assert [row[:2] for row in rows] == [(2, ("café", "Zürich")), (5, ("a b", "c"))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("before", [2**20 - 1, 2**20 + 9])
def test_encoding_is_detected_at_or_after_block_boundary(write_file, encoding, before):
    text = "a" * before + "é Zürich\n"
    assert read_text(write_file(text, encoding=encoding)) == text


def test_titles_are_split_off(write_file):
    titles, rows = split_titles(read_rows(write_file("My graph\nfrom,to\n1,2\n2,3\n")))
    assert ([row.line for row in titles], [row.line for row in rows]) == ([1], [2, 3, 4])


def test_large_and_binary_files_are_rejected(write_file):
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_text(write_file("1\n" * 2**20), max_bytes=2**20)
    with pytest.raises(InputError, match="not a text file"):
        read_rows(write_file("PK\x03\x04\0\0\0\x08"))
