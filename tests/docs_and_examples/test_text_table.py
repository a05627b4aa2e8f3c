"""The text example reads files as people save them, or says what to mend."""

import csv
import importlib.util
import io
from pathlib import Path

import pytest

spec = importlib.util.spec_from_file_location(
    "text_table", Path(__file__).parents[2] / "examples" / "text" / "table.py"
)
table = importlib.util.module_from_spec(spec)
spec.loader.exec_module(table)

EXAMPLES = {
    "Lunch at the café?": "ham",
    "Win £100, now; really": "spam",
    'She said "no", twice': "ham",
    "Claim your prize": "spam",
}
ROWS = [(label, text) for text, label in EXAMPLES.items()]
TSV = "".join(f"{label}\t{text}\n" for label, text in ROWS)


def saved(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


CSV = saved([("label", "text"), *ROWS])
WIDE = saved([("id", "Kind", "Note"), *((i, *row) for i, row in enumerate(ROWS))])
NUMBERED = saved((i, *row) for i, row in enumerate(ROWS))

SAME = {
    "plain tsv": TSV,
    "quoted tsv": saved(ROWS, "\t"),
    "comma": saved(ROWS),
    "semicolon": saved(ROWS, ";"),
    "all quoted": saved(ROWS, ";", quoting=csv.QUOTE_ALL),
    "header": CSV,
    "unfamiliar header": "v1\tv2\n" + TSV,
    "header named after a label": "spam\ttext\n" + TSV,
    "header repeated": CSV + CSV,
    "title": "Messages in March\n\n" + CSV,
    "text first": saved(row[::-1] for row in ROWS),
    "text first, header": saved([("Text", "Label"), *(row[::-1] for row in ROWS)]),
    "index column": ",label,text\n" + NUMBERED,
    "bom": CSV.encode("utf-8-sig"),
    "utf-16 le": ("\ufeff" + TSV).encode("utf-16-le"),
    "utf-16 be": ("\ufeff" + TSV).encode("utf-16-be"),
    "utf-16 without bom": TSV.encode("utf-16-le"),
    "cp1252": CSV.encode("cp1252"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": TSV.replace("\n", "\r"),
    "no final newline": TSV.rstrip(),
    "blank rows": "\n" + CSV.replace("\n", "\n\n,\n  \n"),
    "trailing empty columns": CSV.replace("\n", ",,,\n"),
    "padded": TSV.replace("\t", " \t "),
    "duplicates": TSV + TSV,
    "duplicate with a combining accent": TSV + "ham\tLunch at the cafe\u0301?\n",
    "label in another case": TSV + "SPAM\tClaim your prize\n",
}

EXTRA = {
    "unclosed quote": (TSV + 'ham\t"Hi\nspam\tBuy\n', {'"Hi': "ham", "Buy": "spam"}),
    "opening quotation": (TSV + 'ham\t"Hi" he said\n', {'"Hi" he said': "ham"}),
    "stray quotes that pair": (TSV + 'ham\t"Hi\nspam\tBuy"\n', {'"Hi': "ham", 'Buy"': "spam"}),
    "multi-line csv": (CSV + 'ham,"Hi,\r\n\r\nyes, you"\n', {"Hi,\n\nyes, you": "ham"}),
    "multi-line tsv": (TSV + 'ham\t"Hi\nthere"\n', {"Hi\nthere": "ham"}),
    "more lines with a semicolon than rows": (
        CSV + 'ham,"' + "Hi;\n" * 9 + 'bye"\n',
        {"Hi;\n" * 9 + "bye": "ham"},
    ),
    "line separator": (TSV + "ham\tHi\u2028there\n", {"Hi\u2028there": "ham"}),
    "long text": (CSV + f"ham,{'a' * 200_000}\n", {"a" * 200_000: "ham"}),
}

NOTED = {
    "no text": (CSV + "ham,\n", "Skipped 1 rows with no text or no label, from line 6"),
    "no label": (CSV + ",Hello\n", "Skipped 1 rows with no text or no label, from line 6"),
    "two labels": (CSV + "ham,Hi\nspam,Hi\n", "Skipped 1 texts that have more than one label"),
    "encoding": (CSV.encode("cp1252"), "Windows-1252"),
    "header": (CSV, "Took line 1 for a header"),
}

REFUSED = {
    "empty": ("\n", {}, "the file is empty"),
    "header only": ("label,text\n", {}, "only one row"),
    "one column": ("Hello\nGoodbye\n", {}, "only one column"),
    "workbook": (b"PK\x03\x04\x14\0\0\0\xff", {}, "save it as CSV in UTF-8"),
    "unquoted comma": (CSV + "ham,Hi, you\n", {}, "line 6 has 3 columns, not 2"),
    "unquoted line break": (TSV + "ham\tHi\nthere\n", {}, "line 6 has 1 columns, not 2"),
    "unclosed quote": (CSV + 'ham,"Hi\nspam,Buy\n', {}, "line 6 has a stray double quote"),
    "stray quotes that pair": (CSV + 'ham,"Hi\nspam,Buy"\n', {}, "quote on line 6 runs on"),
    "unclear columns": (WIDE, {}, "among ['id', 'Kind', 'Note']; name the columns"),
    "unknown name": (CSV, {"text_column": "txt"}, "1 to 2 or one of ['label', 'text']"),
    "name without header": (TSV, {"text_column": "text"}, "the file has no header"),
    "number too high": (TSV, {"label_column": "3"}, "a number from 1 to 2"),
    "one column twice": (TSV, {"text_column": "1", "label_column": "1"}, "can't tell"),
    "numbers for texts": ("1,ham\n2,ham\n3,spam\n4,spam\n", {}, "column 1 holds no words"),
    "one label": ("ham\tHi\nham\tBye\n", {}, "fewer than two labels"),
    "mistyped label": (TSV + "sapm\tBuy\n", {}, "the label 'sapm' (line 5)"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **columns):
        path = tmp_path / "data"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return table.read_examples(str(path), **columns)

    return read


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_every_form_gives_the_same_examples_in_order(read, content):
    assert list(read(content).items()) == list(EXAMPLES.items())


@pytest.mark.parametrize(("content", "extra"), EXTRA.values(), ids=EXTRA)
def test_awkward_texts_are_kept_whole(read, content, extra):
    assert read(content) == EXAMPLES | extra


@pytest.mark.parametrize(
    ("content", "text", "label"), [(WIDE, "note", "Kind"), (WIDE, "3", "2"), (NUMBERED, "3", "2")]
)
def test_columns_by_name_or_number(read, content, text, label):
    assert read(content, text_column=text, label_column=label) == EXAMPLES


@pytest.mark.parametrize(("content", "note"), NOTED.values(), ids=NOTED)
def test_guesses_and_skipped_rows_are_noted(read, capsys, content, note):
    assert read(content) == EXAMPLES
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(("content", "columns", "cause"), REFUSED.values(), ids=REFUSED)
def test_refusals_are_one_line(read, content, columns, cause):
    with pytest.raises(SystemExit) as error:
        read(content, **columns)
    assert cause in error.value.code
    assert "\n" not in error.value.code


def test_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"absent\.tsv: No such file or directory; give --data"):
        table.read_examples(str(tmp_path / "absent.tsv"))
