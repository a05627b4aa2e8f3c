"""Read labelled texts from a TSV or CSV file, as people and spreadsheets save them."""

import csv
import io
import json
import re
import sys
import unicodedata
from collections import Counter
from pathlib import Path
from statistics import mode

TEXT_NAMES = ("text", "message", "sentence", "sms", "review", "comment", "content", "body", "tweet")
LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment")
NAME_THEM = "name the columns with --text_column and --label_column"
QUOTE_IT = 'put the text in double quotes, and write a quote within it as ""'


class TableError(Exception):
    """What is wrong with the file, and how to fix it."""


def read_examples(
    path: str, text_column: str | None = None, label_column: str | None = None
) -> dict[str, str]:
    """Map each distinct text to its label, or exit with a one-line error.

    A column is a header's name or a number from 1. What is guessed or skipped is noted on stderr.
    """
    try:
        delimiter, rows = split_rows(read_text(path))
        header, rows = split_header(rows, text_column, label_column)
        text, label = choose_columns(header, rows, text_column, label_column)
        check_quotes(rows, delimiter, label)
        examples = collect(rows, text, label)
    except TableError as error:
        raise SystemExit(f"{path or '--data'}: {error}") from None
    note(f"Read {len(examples)} distinct texts from column {text + 1}, labels from {label + 1}.")
    return examples


def note(message: str) -> None:
    print(message, file=sys.stderr)


def read_text(path: str) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise TableError(f"{error.strerror}; give --data the path of a TSV or CSV file") from None
    try:
        content = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, by its first bytes
    except UnicodeDecodeError:
        note("The file is not UTF-8, so it is read as Windows-1252. If wrong, save as UTF-8.")
        content = data.decode("cp1252", errors="replace")
    if "\0" in content:
        raise TableError("not text in a known encoding; unpack it, or save it as CSV in UTF-8")
    if not content.strip():
        raise TableError("the file is empty; give one text and its label on each line")
    return unicodedata.normalize("NFC", content).replace("\r\n", "\n").replace("\r", "\n")


def parse(content: str, delimiter: str) -> dict[int, list[str]]:
    """Return the rows of a quoted table that aren't blank, by the line on which each starts."""
    csv.field_size_limit(max(len(content), csv.field_size_limit()))
    file = io.StringIO(content)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows[line] = [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error:
        raise TableError(f"line {line} has a stray double quote; {QUOTE_IT}") from None
    return rows


def width(cells: list[str]) -> int:
    """Count cells up to the last that holds something."""
    return max(i + 1 for i, cell in enumerate(cells) if cell)


def split_rows(content: str) -> tuple[str, dict[int, list[str]]]:
    """Split at the delimiter that is on the most lines outside quotes, as every row has one."""
    unquoted = re.sub(r'"[^"]*"', "", content).split("\n")
    delimiter = max("\t;,", key=lambda mark: sum(mark in line for line in unquoted))
    if delimiter not in content:
        raise TableError("found only one column; put a tab, comma or semicolon after each label")
    if delimiter != "\t":
        return delimiter, parse(content, delimiter)

    # Many TSV files know no quoting: their quotes are part of the text, paired or not.
    numbered = [(n, line) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    plain = {n: [cell.strip() for cell in line.split("\t")] for n, line in numbered}
    try:
        quoted = parse(content, "\t")
    except TableError:
        return "\t", plain
    joins_whole_rows = len(quoted) < len(plain) and len(set(map(width, plain.values()))) == 1
    return "\t", plain if joins_whole_rows else quoted


def split_header(
    rows: dict[int, list[str]], *named: str | None
) -> tuple[list[str], dict[int, list[str]]]:
    """Return the header (empty if there is none) and the rows under it, all of one width."""
    start = next((n for n, cells in rows.items() if sum(map(bool, cells)) > 1), min(rows))
    if start > min(rows):
        note(f"Skipped the title or incomplete rows above line {start}.")
    rows = {n: cells for n, cells in rows.items() if n >= start}
    first = rows[start]

    # A label comes again further down its column; a column's name does not.
    others = {n: cells for n, cells in rows.items() if cells != first}
    seen = {(i, cell.lower()) for cells in others.values() for i, cell in enumerate(cells)}
    unique = [cell.lower() for i, cell in enumerate(first) if (i, cell.lower()) not in seen]
    names = {*TEXT_NAMES, *LABEL_NAMES, *(n.lower() for n in named if n and not n.isdecimal())}
    has_header = not names.isdisjoint(unique) or sum(map(bool, unique)) == sum(map(bool, first))
    if has_header:
        note(f"Took line {start} for a header.")
        rows = others
    if not rows:
        raise TableError("found only one row; give at least two texts for each label")

    size = width(first) if has_header else max(width(first), mode(map(width, rows.values())))
    for line, cells in rows.items():
        if len(cells) < size or width(cells) > size:
            raise TableError(
                f"line {line} has {width(cells)} columns, not {size}; "
                f"complete or remove the row or, if its text was split, {QUOTE_IT}"
            )
    return first[:size] if has_header else [], {n: cells[:size] for n, cells in rows.items()}


def find_column(
    header: list[str], size: int, wanted: str | None, usual_names: tuple[str, ...]
) -> int | None:
    names = (wanted.lower(),) if wanted else usual_names
    found = [i for i, name in enumerate(header) if name.lower() in names]
    if len(found) == 1:
        return found[0]
    if not wanted:
        return None
    if wanted.isdecimal() and 1 <= int(wanted) <= size:
        return int(wanted) - 1
    choices = f" or one of {header}" if header else " (the file has no header)"
    raise TableError(f"no single column is {wanted!r}; give a number from 1 to {size}{choices}")


def choose_columns(
    header: list[str], rows: dict[int, list[str]], text_column: str | None, label_column: str | None
) -> tuple[int, int]:
    """Return the positions of the text and the label."""
    distinct = [len(set(column)) for column in zip(*rows.values(), strict=True)]
    text = find_column(header, len(distinct), text_column, TEXT_NAMES)
    label = find_column(header, len(distinct), label_column, LABEL_NAMES)
    if len(distinct) == 2:
        if text is None and label is None and distinct[0] != distinct[1]:
            text = distinct.index(max(distinct))
        if text is None and label is not None:
            text = 1 - label
        if label is None and text is not None:
            label = 1 - text
    if text is None or label is None or text == label:
        columns = header or f"{len(distinct)} columns"
        raise TableError(f"can't tell the text and the label among {columns}; {NAME_THEM}")
    if not text_column and not any(char.isalpha() for row in rows.values() for char in row[text]):
        raise TableError(f"column {text + 1} holds no words; {NAME_THEM}")
    return text, label


def check_quotes(rows: dict[int, list[str]], delimiter: str, label: int) -> None:
    """Refuse two stray quotes that happen to be valid CSV and swallow the rows between them."""
    labels = {cells[label] for cells in rows.values()} - {""}
    for line, cells in rows.items():
        for cell in cells:
            parts = [part.split(delimiter) for part in cell.split("\n")]
            inner = parts[1:] if label == 0 else parts[:-1]
            if any(len(p) > 1 and p[0 if label == 0 else -1].strip() in labels for p in inner):
                raise TableError(f"a quote on line {line} runs on into the next rows; {QUOTE_IT}")


def collect(rows: dict[int, list[str]], text: int, label: int) -> dict[str, str]:
    """Drop incomplete rows and repeated texts, and check that the rest can be split by label."""
    examples: dict[str, str] = {}
    spellings: dict[str, str] = {}
    incomplete, disputed = [], set()
    for line, cells in rows.items():
        if not cells[text] or not cells[label]:
            incomplete.append(line)
            continue
        name = spellings.setdefault(cells[label].lower(), cells[label])
        if examples.setdefault(cells[text], name) != name:
            disputed.add(cells[text])
    if incomplete:
        note(f"Skipped {len(incomplete)} rows with no text or no label, from line {incomplete[0]}.")
    if disputed:
        note(f"Skipped {len(disputed)} texts that have more than one label.")
    examples = {key: name for key, name in examples.items() if key not in disputed}

    counts = Counter(examples.values())
    if len(counts) < 2:
        raise TableError(f"column {label + 1} has fewer than two labels; add rows, or {NAME_THEM}")
    rarest, count = counts.most_common()[-1]
    if count < 2:
        line = next(n for n, cells in rows.items() if cells[label] == rarest)
        raise TableError(
            f"only one text has the label {rarest[:40]!r} (line {line}); "
            f"correct or remove that row, add another, or {NAME_THEM}"
        )
    return examples
