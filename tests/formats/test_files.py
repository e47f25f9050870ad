"""Files as people save them give the prompts that they hold, and a broken file is refused with its line."""

import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rlhf import Source, UsageError
from lit_rlhf.formats import textfile
from tests.reading.common import answered, contents, json_lines, opened, read, seeded, turns, write

# docs/data.md states these limits.
MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 200

PAIRS = [("Bond, in digits?", "007"), ("Half;\nof one", "1/2"), ('Café "grand"', "1,000,000"), ("Sodium’s sign", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    """Return the text of a CSV file."""
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    """Return the bytes of a Parquet file."""
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


CLEAN = {
    "a.jsonl": json_lines(ROWS),
    "a.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
}
SAVED = {
    "utf-8": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank rows": lambda text: f"\n{text}\n \n".encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them_give_the_clean_prompts(tmp_path, name, saved):
    data = SAVED[saved](CLEAN[name])
    assert answered(read(write(tmp_path / name, data))) == PAIRS
    assert answered(read(write(tmp_path / f"{name}.gz", gzip.compress(data)))) == PAIRS


LAYOUTS = {
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Our quiz, second draft\n\n" + table(),
    "title-like-a-column.csv": "Question,\n" + table(),
    "names.csv": table(header=(" Question ", "Final Answer")),
    "trailing-commas.csv": table([(*pair, "") for pair in PAIRS], ("question", "answer", "")),
    "joined.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "fenced.csv": f"```csv\n{table()}```\n",
    "lines.json": json_lines(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "NAMES.JSONL": json_lines({"QUESTION": question, "Answer ": answer} for question, answer in PAIRS),
    "a.parquet": parquet(ROWS),
    "a.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_other_layouts_give_the_clean_prompts(tmp_path, name):
    assert answered(read(write(tmp_path / name, LAYOUTS[name]))) == PAIRS


def test_plain_text_is_one_prompt_a_line(tmp_path):
    assert contents(read(write(tmp_path / "a.txt", "one, two \r\n\r\n{three}"))) == ["one, two", "{three}"]


def test_a_single_column_keeps_its_unquoted_commas(tmp_path):
    assert contents(read(write(tmp_path / "a.csv", 'prompt\none, two\n"three, four"\n'))) == ["one, two", "three, four"]


def test_a_code_fence_is_a_prompt_unless_it_closes_one_around_the_table(tmp_path):
    assert contents(read(write(tmp_path / "a.csv", "```csv\nprompt\none\n```\n"))) == ["one"]
    assert contents(read(write(tmp_path / "a.csv", "prompt\none\n```\n"))) == ["one", "```"]


def test_columns_are_given_by_position_with_or_without_a_header(tmp_path):
    rows = '"so" good , really\t1\nbad , sadly\t0\n'
    for header in ("", "sentence\tlabel\n"):
        prompts = read(write(tmp_path / "a.tsv", header + rows), prompt_column=0, answer_column=1)
        assert answered(prompts) == [('"so" good , really', "1"), ("bad , sadly", "0")]


def test_a_title_above_a_table_without_a_header_is_refused(tmp_path):
    with pytest.raises(UsageError, match="line 1: this looks like a title"):
        read(write(tmp_path / "a.csv", "Our quiz,\na,1\nb,2\n"), prompt_column=0)


def test_a_column_that_mixes_numbers_and_text_loads_unchanged(tmp_path):
    prompts = read(write(tmp_path / "a.jsonl", json_lines({"prompt": "p", "answer": a} for a in (7, "1/2", 2.5))))
    assert [prompt.columns["answer"] for prompt in prompts] == [7, "1/2", 2.5]
    assert [prompt.columns["ground_truth"] for prompt in prompts] == ["7", "1/2", "2.5"]


def test_a_row_with_a_list_named_data_is_not_taken_for_a_container_of_rows(tmp_path):
    file = write(tmp_path / "a.jsonl", json_lines([{"task": "sort", "data": ["b", "a"]}]))
    assert contents(read(file, prompt_column="task")) == ["sort"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_list_of_messages_among_json_lines_is_one_row(tmp_path, name):
    file = write(tmp_path / name, json_lines([{"prompt": "a"}, turns("b", "c", "d")]))
    assert contents(read(file)) == ["a", turns("b", "c", "d")]


def test_what_python_s_json_module_writes_reads_back(tmp_path):
    row = {"prompt": "a", "id": 10**30, "score": float("inf"), "note": "\ud83d"}
    assert read(write(tmp_path / "a.json", json.dumps([row])))[0].columns == row


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_bytes_that_are_not_utf_8_are_refused_with_their_line_until_the_encoding_is_named(tmp_path, name):
    prompts = ["a" * 1_100_000, "b", "5 złotych"]
    text = {
        "a.txt": "\n" + "\r\n".join(prompts),
        "a.csv": "\r\n".join(["prompt", *prompts]),
        "a.jsonl": "\n" + json_lines(prompts),
        "a.json": json.dumps(prompts, indent=1, ensure_ascii=False),
    }[name]
    file = write(tmp_path / name, text.encode("cp1250"))
    with pytest.raises(UsageError, match=f"{name}, line 4: the byte 0xb3 .*`encoding`"):
        opened(file)
    assert contents(read(Source(file, encoding="cp1250"), max_prompt_tokens=9, overlong="drop")) == prompts[1:]


def test_a_byte_order_mark_wins_over_the_named_encoding(tmp_path):
    file = write(tmp_path / "a.txt", "złoty".encode("utf-8-sig"))
    assert contents(read(Source(file, encoding="cp1250"))) == ["złoty"]


@pytest.mark.parametrize(
    ("cell", "meant"), [("3.600", "3600"), ("1,250", "1.250"), ("1.234,5", "1234.5"), ("-1.200.000 €", "-1200000 €")]
)
def test_a_number_that_depends_on_the_decimal_mark_is_refused_until_that_is_named(tmp_path, cell, meant):
    file = write(tmp_path / "a.csv", f"question;answer\nHalf of 2,5?;7\nAnd this?;{cell}\n")
    with pytest.raises(UsageError, match="line 3: the number .* column 'answer'.*decimal=\",\""):
        read(file)
    assert answered(read(Source(file, decimal=","))) == [("Half of 2,5?", "7"), ("And this?", meant)]
    assert answered(read(Source(file, decimal=".")))[1] == ("And this?", cell)


def test_a_table_with_commas_has_decimal_points(tmp_path):
    file = write(tmp_path / "a.csv", 'question,answer\na,3.142\nb,"1,250"\n')
    assert answered(read(file)) == [("a", "3.142"), ("b", "1,250")]


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#REF!", "#NAME?", "#WERT!", "#¡VALOR!", "Err:502", "########"])
def test_a_formulas_error_is_refused_where_it_would_be_the_answer(tmp_path, error):
    with pytest.raises(UsageError, match="line 3: the column 'answer' holds .* spreadsheet's formula"):
        read(write(tmp_path / "a.csv", f"question,answer\na,#1\nb,{error}\n"))
    assert answered(read(write(tmp_path / "a.csv", f"question,answer,note\na,#FFF,{error}\n"))) == [("a", "#FFF")]


@pytest.mark.parametrize("odd", ["NaN", '"a\ttab"', '"\\ud83dx"', "1" * 30])
def test_an_array_with_more_than_strict_json_gives_every_record_once(tmp_path, odd):
    rows = [json.dumps({"prompt": f"{number} " + "x" * 100_000}) for number in range(6)]
    rows.insert(4, f'{{"prompt": "odd", "note": {odd}}}')
    prompts = read(write(tmp_path / "a.json", f"[{','.join(rows)}]"))
    assert [prompt.content.split()[0] for prompt in prompts] == ["0", "1", "2", "3", "odd", "4", "5"]
    assert repr(prompts[4].columns["note"]) == repr(json.loads(odd, strict=False))


def test_no_row_vanishes_without_a_count(tmp_path, logged):
    file = write(tmp_path / "a.csv", "Quiz\nprompt,answer\nfirst,1\n,\n,2\nprompt,answer\nx,3\nfar too long,4\nlast,\n")
    data = opened(file, min_prompt_chars=2, max_prompt_tokens=8, overlong="drop")
    assert data.num_prompts == 2
    (line,) = logged
    causes = {
        "rows above the header skipped": 1,
        "blank rows skipped": 4,
        "dropped for an empty prompt": 5,
        "repeated headers skipped": 6,
        "dropped as shorter than `min_prompt_chars`": 7,
        "dropped as over 8 tokens": 8,
        "kept without an answer": 9,
    }
    for cause, number in causes.items():
        assert f"1 {cause} (first: {file}, line {number})" in line


BROKEN = {
    "syntax.jsonl": ('{"prompt": "a"}\n\n{"prompt": oops}\n', "line 3: .*not valid JSON.*oops"),
    "cut.json": ('[\n{"prompt": "a"},\n{"prompt": "b', "line 3: .*Unterminated string"),
    "unclosed.json": ('[\n{"prompt": "a"}', "line 2: .*closing bracket"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' stands twice"),
    "missing.jsonl": ('{"prompt": "a"}\n{"answer": "b"}', "line 2: no column of 'answer'"),
    "number.jsonl": ('"a"\n5', "line 2: a row must be"),
    "half.jsonl": ('{"prompt": "\\ud83d"}', "line 1: .*half of a character"),
    "case.jsonl": ('{"prompt": "a", "Prompt": "b"}', "line 1: .*differ only in case"),
    "wide.csv": ('question,answer\n"a\nb",1\nc,1,000\n', "line 4: 3 cells where the table has 2"),
    "narrow.csv": ("question,answer\na,1\nb\n", "line 3: 1 cells where"),
    "quote.csv": ('question,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is stray or never closed"),
    "twice.csv": ("question,question\na,b\n", "line 1: .*more than once"),
    "totals.csv": ("question,answer\ntotal,5\nb,2\nTotal,7\n", "line 4: .*row of totals"),
    "late.csv": ("a,1\nb,2\nc,3\nd,4\nquestion,5\ne,6\n", "line 1: .*would be skipped"),
    "headerless.tsv": ("good\t1\nbad\t0\n", "line 1: .*`prompt_column`.*position"),
    "damaged.txt": ("café\n".encode() + b"caf\xe9\n", "line 2: .*0xe9.*`encoding`"),
    "russian.txt": ("Привет".encode("cp1251"), "line 1: .*`encoding`"),
    "unmarked.txt": ("abc".encode("utf-16-le"), "line 1: .*NUL.*`encoding`"),
    "twice.json": ('[{"prompt": "a"}, {"prompt": "a", "prompt": "b"}]', "record 2: the key 'prompt' stands twice"),
    "deep.json": ("[" * 1000, "record 1: a record may nest"),
    "binary.txt": (b"abcdef\0", "line 1: .*NUL"),
    "cut.jsonl.gz": (gzip.compress(json_lines(ROWS).encode())[:-9], "cannot be read"),
    "pointer.parquet": ("version 1", "cannot be read as Parquet"),
    "book.xlsx": ("PK", "unknown kind of file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_are_refused_with_file_line_and_cause(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_an_empty_file_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match=f"No prompts in .*{name}"):
        read(write(tmp_path / name, ""))


def test_another_encoding_can_be_named(tmp_path):
    file = write(tmp_path / "a.txt", "Привет".encode("cp1251"))
    assert contents(read(Source(file, encoding="cp1251"))) == ["Привет"]


@pytest.mark.parametrize(
    ("name", "opening"),
    [("a.jsonl", '{"prompt": "'), ("a.json", '[{"prompt": "'), ("a.csv", "prompt\n"), ("a.txt", "")],
)
def test_an_endless_record_is_refused_at_the_size_limit(tmp_path, name, opening):
    # The damaged end shows that reading stopped well before it.
    megabyte = gzip.compress(b"a" * 1_000_000)
    endless = gzip.compress(opening.encode()) + megabyte * (4 * MAX_RECORD_CHARS // 1_000_000)
    with pytest.raises(UsageError, match=r"(line|record) \d: a record may hold at most 16,000,000 characters"):
        read(write(tmp_path / f"{name}.gz", endless[:-9]))


def test_nesting_is_read_up_to_its_limit_and_refused_past_it(tmp_path):
    def nested(depth):
        lists = "[" * (depth - 1) + "]" * (depth - 1)
        return write(tmp_path / "a.jsonl", '{"prompt": "a", "x": ' + lists + "}")

    assert contents(read(nested(MAX_NESTING))) == ["a"]
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(UsageError, match="line 1: a record may nest at most 200"):
            read(nested(depth))


letters = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from('",;\t\n{}[]\\ ')
cells = st.text(letters, max_size=12)
prompt_rows = st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=6)


@seeded
@given(rows=prompt_rows, delimiter=st.sampled_from(",;\t"), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_table_reads_back_as_written(tmp_path, rows, delimiter, encoding):
    file = write(tmp_path / "a.csv", table(rows, ("prompt", "note"), delimiter=delimiter).encode(encoding))
    assert [(prompt.content, prompt.columns["note"]) for prompt in read(file)] == rows


@seeded
@given(rows=prompt_rows, chunk=st.integers(1, 40), array=st.booleans(), ascii_only=st.booleans())
def test_any_json_reads_back_as_written_wherever_its_chunks_end(tmp_path, monkeypatch, rows, chunk, array, ascii_only):
    monkeypatch.setattr(textfile, "CHUNK_BYTES", chunk)
    records = [{"prompt": prompt, "note": [note, -1.5e-30, None, True]} for prompt, note in rows]
    text = json.dumps(records, indent=1, ensure_ascii=ascii_only) if array else json_lines(records)
    assert [prompt.columns for prompt in read(write(tmp_path / "a.json", text))] == records


@seeded
@given(
    name=st.sampled_from(sorted(CLEAN)), start=st.integers(0, 100), noise=st.binary(max_size=4), cut=st.integers(0, 9)
)
def test_a_damaged_file_gives_prompts_or_a_message_that_names_it(tmp_path, name, start, noise, cut):
    clean = CLEAN[name].encode()
    try:
        assert read(write(tmp_path / name, clean[:start] + noise + clean[start + cut :]))
    except UsageError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('Quiz\t\r\nQuestion\tAnswer\r\n"é, ""x"""\t007\r\n', {}, [('é, "x"', "007")]),
        ("a\t1\r\nb\t2\r\n", {"prompt_column": 0, "answer_column": 1}, [("a", "1"), ("b", "2")]),
        ('Prompt\r\n"a\nb"\r\nc, d\r\n', {}, [("a\nb", None), ("c, d", None)]),
        ('"open\tquote\nanswer\n', {}, [('"open\tquote', None), ("answer", None)]),
    ],
)
def test_a_text_file_is_a_table_only_where_excel_saved_one(tmp_path, text, options, expected):
    assert answered(read(write(tmp_path / "a.txt", text.encode("utf-16")), **options)) == expected
