"""Readers for user-supplied text files and delimited tables."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO
from unicodedata import normalize

from charset_normalizer import from_bytes

from ctwm_gym.errors import InputError

MAX_BYTES = 256 * 2**20
_BLOCK_BYTES = 2**20
_SEPARATORS = "\t;,|"  # Ties go to the first, since a semicolon file may contain decimal commas.
_SAMPLE_LINES = 200  # The separator and width are inferred from this many lines, so a long file can be streamed.
NUMBER = re.compile(
    r"[-+\u2212(]?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?[)%]?|[-+]?(nan|inf)|n/?a|null|#[A-Z][A-Z/0]+[!?]|#N/A", re.I
)
"""Matches a cell of a numeric column, valid or not. The last two alternatives are spreadsheet error values."""
_SKIPPED_LINE = re.compile(
    r"""(?:[\s,;|]|"")*$          # nothing but separators
    | \|[-:|\ ]*$                 # the rule under a Markdown header
    | \s*sep=.\s*$                # Excel's hint
    | \s*"?\#+\ (?!\s*\d+\s*$)    # a comment, unless it could be the count of the token "#"
    """,
    re.VERBOSE,
)
_WIDTH_VARIANTS = re.compile(r"[\u00a0\u202f\u3000\uff00-\uffef]+")
_COMMA_IN_NUMBER = re.compile(r"[^,]*\s\d{1,3}(,\d{3})+|[^,\s]+\s+[^,\s]+\s+\d+,\d+")


class TableRow(NamedTuple):
    """One row of a table."""

    line: int
    """The number of the line where it starts."""
    cells: tuple[str, ...]
    """Stripped of whitespace, without trailing empty cells."""
    text: str
    """The raw text of that line."""

    @property
    def starts_with_hash(self) -> bool:
        """Whether the line starts with a `#` that is not in quotes, as a comment does."""
        return self.text.lstrip().startswith("#")

    def make_error(self, problem: str) -> InputError:
        return InputError(f"line {self.line}: {self.text.strip()[:60]!r} {problem}")


@contextmanager
def open_text(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> Iterator[TextIO]:
    """Open a UTF-8, UTF-16 or Windows-1252 file, to be read a line at a time with `\\n` line ends.

    An `InputError` raised in the block is prefixed with `path`.
    """
    decode_error = InputError(f"{path} is not a text file. Save it as CSV or plain text, in UTF-8.")
    with Path(path).expanduser().open("rb") as raw_file:
        file = raw_file if raw_file.seekable() else io.BytesIO(raw_file.read(max_bytes + 1))
        if file.seek(0, os.SEEK_END) > max_bytes:
            raise InputError(f"{path} exceeds the size limit of {max_bytes / 2**20:g} MB.")
        match = from_bytes(_read_encoding_sample(file), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
        if match is None or "\0" in str(match):
            raise decode_error
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, "utf_8_sig" if match.encoding == "utf_8" else match.encoding)
        except UnicodeDecodeError:
            raise decode_error from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def read_text(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> str:
    """Return the full text of a file that `open_text` accepts."""
    with open_text(path, max_bytes=max_bytes) as file:
        return file.read()


def parse_rows(lines: Iterable[str]) -> Iterator[TableRow]:
    """Parse a table separated by tabs, semicolons, commas, bars or spaces.

    Empty rows and `#` comments are skipped. Titles and headers are kept: see `split_titles`. `csv.Sniffer` and
    `pandas.read_csv` are not used, because they misread files with title rows or unescaped quotes.
    """
    numbered_lines = ((number, line) for number, line in enumerate(lines, 1) if not _SKIPPED_LINE.match(line))
    sample = list(islice(numbered_lines, _SAMPLE_LINES))
    separator = _detect_separator([line.strip() for _, line in sample])
    parse = _parse_csv_rows if separator in ",;" else _parse_single_line_rows
    return _skip_comments(parse(chain(sample, numbered_lines), separator))


def split_titles(rows: list[TableRow]) -> tuple[list[TableRow], list[TableRow]]:
    """Return (titles, remaining rows). Titles are leading rows that contain words and differ from the modal width."""
    width = get_modal_width(rows)
    for index, row in enumerate(rows):
        if len(row.cells) == width or not re.search(r"[^\W\d]", "".join(row.cells)):
            return rows[:index], rows[index:]
    return rows, []


def get_modal_width(rows: Sequence[TableRow]) -> int:
    """Return the most frequent cell count. Ties go to later rows, since titles come first."""
    widths = [len(row.cells) for row in rows[:_SAMPLE_LINES]]
    return max(reversed(widths), key=widths.count, default=0)


def normalize_name(name: str) -> str:
    """Apply NFC and fold width variants. Unlike NFKC, this keeps "x²" and "x2" distinct."""
    return (
        name
        if name.isascii()
        else normalize("NFC", _WIDTH_VARIANTS.sub(lambda match: normalize("NFKC", match[0]), name))
    )


def _read_encoding_sample(file: BinaryIO) -> bytes:
    """Return the first non-ASCII block, or else the last block. ASCII does not distinguish the encodings."""
    file.seek(0)
    block = b""
    while block.isascii() and (next_block := file.read(_BLOCK_BYTES)):
        block = next_block
    if b"\0" not in block:  # Not UTF-16: complete a UTF-8 sequence that the block boundary may have split.
        block += bytes(takewhile(range(0x80, 0xC0).__contains__, file.read(3)))
    return block


def _detect_separator(sample: list[str]) -> str:
    """Return the separator that occurs in a majority of the lines, or else a space."""
    separator = max(_SEPARATORS, key=lambda candidate: sum(candidate in line for line in sample))
    if 2 * sum(separator in line for line in sample) <= len(sample):
        return " "
    if separator == "," and all(map(_COMMA_IN_NUMBER.fullmatch, sample)):
        raise InputError(
            f"in {sample[0][:60]!r}, the comma may separate two columns or be part of a number. "
            "Add a header with commas in it, or write the numbers without commas."
        )
    return separator


def _parse_csv_rows(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[TableRow]:
    """Parse CSV, in which a quoted cell may span several lines."""
    consumed_lines: list[tuple[int, str]] = []

    def iter_lines() -> Iterator[str]:
        for number, line in lines:
            consumed_lines.append((number, line))
            yield line

    try:
        for cells in csv.reader(iter_lines(), delimiter=separator, skipinitialspace=True):
            (number, text), *continuation_lines = consumed_lines
            if continuation_lines and all(
                line.count(separator) >= text.count(separator) > 0 for _, line in continuation_lines
            ):
                raise InputError(
                    f"lines {number} to {continuation_lines[-1][0]} may be one row with a quoted cell, "
                    'or one row each. Write a quote that is part of a name as two, inside quotes: """".'
                )
            consumed_lines.clear()
            yield _make_row(number, cells, text)
    except csv.Error as error:
        raise InputError(f"line {consumed_lines[0][0]}: {error}. Look for a quote that is not closed.") from error


def _parse_single_line_rows(lines: Iterator[tuple[int, str]], separator: str) -> Iterator[TableRow]:
    """Parse rows separated by tabs, bars or spaces. These formats have no escaping, so a stray quote is literal."""
    for number, text in lines:
        line = text.rstrip("\n")
        if separator == " ":
            line = line.replace("\t", " ").partition(" # ")[0].strip(" ")
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True), [])
        except csv.Error:
            cells = re.split(" +", line) if separator == " " else line.split(separator)
        yield _make_row(number, cells, text)


def _make_row(number: int, cells: list[str], text: str) -> TableRow:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return TableRow(number, tuple(cells), text)


def _skip_comments(rows: Iterator[TableRow]) -> Iterator[TableRow]:
    """A line such as `#python 170` is data if its width and numeric columns match the other rows."""
    head = list(islice(rows, _SAMPLE_LINES))
    data_rows = [row for row in head if not row.starts_with_hash]
    width = get_modal_width(split_titles(data_rows)[1] if len(data_rows) > 1 else head)
    reference_cells = next((row.cells for row in reversed(data_rows) if len(row.cells) == width), ())
    numeric = [index for index, cell in enumerate(reference_cells) if NUMBER.fullmatch(cell)]
    has_hash_rows = False
    for row in chain(head, rows):
        if row.starts_with_hash:
            is_data = len(row.cells) == width and all(NUMBER.fullmatch(row.cells[index]) for index in numeric)
            if is_data and re.match(r"\s*#+ ", row.text):
                raise row.make_error('may be a comment or a row. Delete a comment, or put the name in quotes: "#".')
            has_hash_rows = has_hash_rows or is_data
            # After such rows, a mismatching `#name` row is malformed data. Keep it, so that it raises an error.
            if not is_data and not (has_hash_rows and re.match(r"#\w", row.cells[0])):
                continue
        if row.cells:
            yield row
