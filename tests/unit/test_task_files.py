"""A file gives the same tasks however it was saved; and what is ambiguous is refused with its place."""

import datetime
import gzip
import json
import tracemalloc

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import burnish
from burnish.cli.flags import parse_flags
from burnish.config.layers import read_layer
from burnish.data.text import CHUNK, DEEPEST_ROW, LARGEST_ROW, read_text, text_rows
from tests.support.scripted import Scripted, in_turn, play
from tests.support.tasks import inputs, read

ROWS = [
    {"question": "Café, thé; or\nboth?", "answer": "007", "topic_name": "NA"},
    {"question": 'He said "£5"', "answer": "1,250", "topic_name": ""},
]
TASKS = [row | {"prompt": row["question"]} for row in ROWS]
CSV = 'question,answer,topic_name\n"Café, thé; or\nboth?",007,NA\n"He said ""£5""","1,250",\n'
SEMICOLONS = 'question;answer;topic_name\n"Café, thé; or\nboth?";007;NA\n"He said ""£5""";1,250;\n'
TABS = 'question\tanswer\ttopic_name\n"Café, thé; or\nboth?"\t007\tNA\n"He said ""£5"""\t1,250\t\n'
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join([*LINES, ""])
TEXTS = {
    "plain.csv": CSV,
    "UPPER.CSV": CSV,
    "no extension": CSV,
    "semicolons.csv": SEMICOLONS,
    "tabs.csv": TABS,
    "tabs.tsv": TABS,
    "unicode export.txt": TABS,
    "sep line.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Question\nExported, by us,,\n\n" + CSV,
    "title over semicolons.csv": "Questions, answers, topics\n" + SEMICOLONS,
    "empty rows.csv": CSV.replace("NA\n", "NA\n\n,,\n ,,\n") + ",,\n\n",
    "headers.csv": CSV.replace("question,answer,topic_name", " Question\xa0,ANSWER ,Topic Name"),
    "spaces.csv": 'question, answer, topic_name\n"Café, thé; or\nboth?", 007, NA\n"He said ""£5""", "1,250",\n',
    "trailing delimiters.csv": CSV.replace("name\n", "name,,\n").replace("NA\n", "NA,,\n"),
    "short row.csv": CSV.removesuffix(",\n"),
    "index.csv": pandas.DataFrame(ROWS).to_csv(),
    "forced text.csv": CSV.replace("007", '"=""007"""'),
    "header twice.csv": CSV.replace("NA\n", "NA\nquestion,answer,topic_name\n"),
    "plain.jsonl": JSONL,
    "no last line end.jsonl": JSONL.strip(),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "array.JSON": json.dumps(ROWS),
    "blank lines.jsonl": f"\n  {LINES[0]}\t\n \n{LINES[1]}\n\n",
    "run together.jsonl": "".join(LINES),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "by columns.json": pandas.DataFrame(ROWS).to_json(),
    "by columns and ids.json": pandas.DataFrame(ROWS, index=["a", "b"]).to_json(),
    "by ids.json": pandas.DataFrame(ROWS).to_json(orient="index"),
    "split.json": pandas.DataFrame(ROWS).to_json(orient="split"),
}
SAVINGS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "cp1252": lambda text: text.encode("cp1252"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def workbook(path, **sheets):
    """A cell may be a value and its number format."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                value, form = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(row, column, value).number_format = form
    book.save(path)
    return path


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_file_reads_the_same_however_it_was_saved(name, saved):
    for saving, encode in SAVINGS.items():
        assert read(saved(name, encode(TEXTS[name]))) == TASKS, saving


def test_joined_files_keep_their_marks_and_a_line_separator_is_text(saved):
    lines = ['{"prompt": "a\u2028b"}\n', '{"prompt": "c"}\n']
    assert read(saved("a.jsonl", b"".join(line.encode("utf-8-sig") for line in lines))) == [*map(json.loads, lines)]


def test_a_guessed_encoding_is_announced(saved, caplog):
    read(saved("a.csv", CSV.encode("cp1252")))
    assert "read as Windows-1252. Line 2 then has" in caplog.text


@pytest.mark.parametrize("word", ["£5", "naïve", "½ cup", "a\xa0b", "¿Qué año?", "ÀÉ", "café µm"])
def test_a_short_western_file_is_not_taken_for_another_code_page(word, saved):
    assert read(saved("a.csv", f"prompt\n{word}".encode("cp1252"))) == [{"prompt": word}]


@pytest.mark.parametrize("text", ["the cat è the cat\n", "prompt\nthe cat à the cat\n", '<meta charset="gbk"> cafés'])
def test_western_text_stays_western_when_chardet_is_sure_of_another_code_page(text, saved):
    assert read_text(saved("a.txt", text.encode("cp1252"))) == text


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("Сколько будет два плюс два?", "cp1251"),
        ("日本の首都はどこですか。", "cp932"),
        ("한국의 수도는 어디입니까?", "cp949"),
    ],
)
def test_a_code_page_of_another_script_is_read_and_announced(prompt, encoding, saved, caplog):
    assert read(saved("a.csv", ("prompt\n" + f"{prompt}\n" * 5).encode(encoding))) == [{"prompt": prompt}] * 5
    assert "is not UTF-8, so it is read as" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_first_accent_may_come_after_megabytes(encoding, saved):
    text = "prompt\n" + ("x" * 9999 + "\n") * 300 + "café\n"
    assert read(saved("a.csv", text.encode(encoding)))[-1] == {"prompt": "café"}


def test_a_bad_byte_after_megabytes_of_utf_8_is_refused_with_its_line(saved):
    with pytest.raises(burnish.BurnishError, match=r"line 302: .* Save the file as UTF-8"):
        read(saved("a.csv", ("prompt\n" + ("é" * 4999 + "\n") * 300).encode() + b"th\xe9\n"))


def test_regular_commas_in_prose_are_not_taken_for_the_delimiter(saved):
    rows = "".join(f"Add {n}, 2, 3, 4;{n},5\n" for n in range(20))
    assert read(saved("a.csv", "prompt;answer\n" + rows))[0] == {"prompt": "Add 0, 2, 3, 4", "answer": "0,5"}


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        (
            "a.csv",
            'Question\nCost (a, b, c)|question\n"x yes, problem,\nnext"|when problem, the 1,250\n73|"yes, 7\nnext"\n',
            [["x yes, problem,\nnext", "when problem, the 1,250"], ["73", "yes, 7\nnext"]],
        ),
        (
            "a.csv",
            'Question\nCost (a, b, c)\tquestion\n18\t"yes"\ntis\tlem, 3,5\n7 b/c,s,\t55\nno, t/c,d\t"a|b\nnext"',
            [["18", "yes"], ["tis", "lem, 3,5"], ["7 b/c,s,", "55"], ["no, t/c,d", "a|b\nnext"]],
        ),
        (
            "a.csv",
            "Questions, answers, topics\nseed|goal|note, long\n91|http://a.b/c,d|65\nit's a;b|36|7 http://a.b/c,d\n",
            [["91", "http://a.b/c,d", "65"], ["it's a;b", "36", "7 http://a.b/c,d"]],
        ),
        (
            "a.csv",
            'My tasks\nprompt;a\\b;n°\nsix";"poem, problem,a;b ";no, x ',
            [['six"', "poem, problem,a;b ", "no, x "]],
        ),
        (
            "a.txt",
            "prompt\tx|y, z\nit's problem, 12\ta|b yes, problem, 1,250\n",
            [["it's problem, 12", "a|b yes, problem, 1,250"]],
        ),
    ],
)
def test_commas_in_a_header_or_a_title_are_not_taken_for_the_delimiter(name, text, rows, saved):
    found = text_rows(saved(name, text), {"prompt", "question", "problem", "answer"})
    assert [list(row.values()) for _, row in found] == rows


def test_a_table_that_two_delimiters_fit_is_refused_until_it_names_one(saved):
    text = '"seed";"price, EUR"\n"a b";"c,d"\n'
    with pytest.raises(burnish.BurnishError, match=r"could be ',' or ';'.* sep="):
        list(text_rows(saved("a.csv", text), {"prompt"}))
    ((_, row),) = text_rows(saved("a.csv", "sep=;\n" + text), {"prompt"})
    assert row == {"seed": "a b", "price,_eur": "c,d"}
    assert [line for _, line in text_rows(saved("a.txt", text), {"prompt"})] == text.splitlines()


def test_a_column_also_answers_to_its_name_as_typed(saved):
    (task, _) = read(saved("a.csv", TEXTS["headers.csv"]))
    assert (task["Topic Name"], task.get("ANSWER"), "Question" in task, "other" in task) == ("NA", "007", True, False)


def test_an_array_may_hold_all_that_pythons_json_writes(saved):
    (task,) = read(saved("a.json", json.dumps([{"prompt": "q", "answer": 10**30, "note": float("inf")}])))
    assert (task["answer"], task["note"]) == (10**30, float("inf"))


@pytest.mark.slow
def test_rows_that_straddle_a_read_are_whole(saved):
    rows = [{"prompt": "é" * size, "answer": 10**size % 977} for size in (CHUNK - 30, 5, 3 * CHUNK, 1)]
    assert read(saved("a.json", json.dumps(rows))) == rows


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.txt", "One, two\n\n  three; four\n", ["One, two", "three; four"]),
        ("a.csv", 'prompt\nWhat is 1,250 + 3?\n"a, ""b"""\n', ["What is 1,250 + 3?", 'a, "b"']),
        ("a.txt", "Spell it\nA word, question\nOne, two\n", ["Spell it", "A word, question", "One, two"]),
        ("a.txt", "One\nSolution\nTwo\n", ["One", "Solution", "Two"]),
        ("a.csv", "question,kind,part\none,problem,solution\ntwo,x,y\n", ["one", "two"]),
        ("a.tsv", 'prompt\tx\n"Hamlet" is by?\t1\n"two"\t2\n', ['"Hamlet" is by?', '"two"']),
        ("a.tsv", 'prompt\tx\n"one\t1\ntwo"\t2\n', ['"one', 'two"']),
        ("a.jsonl", json.dumps({"prompt": '[{"name": "a"}]'}), ['[{"name": "a"}]']),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.json", '{"prompt": ["one", "two"], "answer": [1, 2]}', ["one", "two"]),
    ],
)
def test_files_of_prompts_alone(name, text, prompts, saved):
    assert [task["prompt"] for task in read(saved(name, text))] == prompts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "prompt,answer\nsum,1,250\n", "a.csv, line 2: this row has 3 cells, but the header has 2"),
        ("a.csv", "prompt,answer\na,1\nTotal: 1\n", "line 3: this row has 1 cell,"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quoted cell does not end"),
        ("a.csv", "prompt,Answer,answer\na,1,2\n", "line 1: two columns are called answer"),
        ("a.csv", "question,problem\na,b\n", "line 2: both question and problem could be the prompt"),
        ("a.csv", "Frage;Antwort\na;1\n", r"line 2: this row has no prompt \(its other fields: frage, antwort"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3: this row has no prompt"),
        ("a.csv", "question,answer\n,2\n", "line 2: .*its question is blank"),
        ("a.csv", "prompt,answer\n", "a.csv is empty"),
        ("a.csv", "prompt\nпривет\n".encode("cp1251"), "line 2: .* Save the file as UTF-8"),
        ("a.csv", "prompt\ncafé\n".encode() + "thé\n".encode("cp1252"), "line 3: .* Save the file as UTF-8"),
        ("a.csv", 'messages\n"[{""role"": ""user"", "\n', "line 2: its conversation is not valid JSON"),
        ("a.jsonl", "{'prompt': 'a'}", "line 1: .* double quotes"),
        ("a.jsonl", "prompt,answer\na,1\n", "line 1: .* one JSON object on each line"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: the array never ends"),
        ("a.json", '[{"prompt": "a"}, {"text": "b"}]', "line 1, row 2: this row has no prompt"),
        ("a.jsonl", '["q", "a"]\n["r", "b"]', "line 2: the rows are lists"),
        ("a.json", '{"instruction": "Solve", "data": [{"question": "a"}]}', 'one task, or the tasks under "data"'),
        ("a.csv", 'prompt\n"[{""from"": ""nobody"", ""value"": ""q""}]"', "line 2: a message is from 'nobody'"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1: .* the type image"),
        ("a.csv.zip", b"PK\x03\x04", "Unpack it"),
        ("a.jsonl", gzip.compress(JSONL.encode())[:-20], "a.jsonl cannot be read"),
        ("a.parquet", b"PAR1 cut short", "a.parquet cannot be read"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04 cut short", "cannot be read as XLSX"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as XLSX"),
    ],
    ids=lambda value: "",
)
def test_what_cannot_be_read_for_certain_is_refused(name, content, words, saved):
    with pytest.raises(burnish.BurnishError, match=words):
        read(saved(name, content))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "csv", "list"])
def test_a_row_beyond_the_limits_is_refused(form, saved):
    def source(value):
        rows = [{"prompt": "a", "x": 1}, {"prompt": "b", "x": value}]
        text = f"prompt,x\na,1\nb,{value}" if form == "csv" else "\n".join(map(json.dumps, rows))
        return rows if form == "list" else saved(f"a.{form}", text)

    def nested(depth):
        return json.loads("[" * depth + "]" * depth)

    with pytest.raises(burnish.BurnishError, match=r"(line [23]|\[1\]): this row is larger than 32 MB"):
        read(source("x" * 3 * LARGEST_ROW))
    if form != "csv":
        assert len(read(source(nested(DEEPEST_ROW - 1)))) == 2
        for depth in (DEEPEST_ROW, 400):
            with pytest.raises(burnish.BurnishError, match="nested more than 64 levels"):
                read(source(nested(depth)))
    with pytest.raises(burnish.BurnishError, match=r"line 1: .* nested more than 64 levels"):
        read(saved("b.jsonl", '{"x": ' + "[" * 10**6))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["jsonl", "json", "csv"])
def test_memory_does_not_grow_with_the_file(form, saved):
    def peak(count):
        rows = [{"prompt": f"{number} {'x' * 1000}"} for number in range(count)]
        text = {"jsonl": "\n".join(map(json.dumps, rows)), "json": json.dumps(rows)}
        path = saved(f"a.{form}", text.get(form) or "\n".join(["prompt", *(row["prompt"] for row in rows)]))
        tracemalloc.start()
        try:
            assert inputs(path, eval={"hold_out": 5}).train[0].by_id(count - 1).task == rows[-1]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(16000) < peak(4000) + 2**20  # the file grows by 12 MB


def test_a_workbook_gives_what_was_typed(tmp_path):
    typed = [
        ["My tasks"],
        [],
        ["Question", "Answer", "Topic name"],
        [ROWS[0]["question"], (7, "000"), "NA"],
        [],
        [ROWS[1]["question"], (1250, "#,##0")],
    ]
    assert read(workbook(tmp_path / "a.XLSX", notes=[["Read me"]], tasks=typed)) == TASKS
    cells = {"12": 12.0, "0.3": 0.1 + 0.2, "50%": (0.5, "0%"), "2.50": (2.5, "0.00"), "2.125": (2.125, "0.0")}
    cells |= {"1/3": (1 / 3, "# ?/?"), "-4": -4, "TRUE": True, "2024-01-02": (datetime.date(2024, 1, 2), "d/m/yyyy")}
    path = workbook(
        tmp_path / "b.xlsx", one=[["prompt"], *([cell] for cell in cells.values())], two=[["prompt"], ["b"]]
    )
    assert [task["prompt"] for task in read(f"{path}@one")] == list(cells)
    with pytest.raises(burnish.BurnishError, match=r"sheets one, two\. Name one: b\.xlsx@one"):
        read(path)
    for cell, words in [("#N/A", "shows the error"), ((datetime.date(2024, 1, 2), "d-mmm"), "such as 1/2")]:
        with pytest.raises(burnish.BurnishError, match=f"row 2: the cell B2 .*{words}"):
            read(workbook(path, one=[["prompt", "answer"], ["a", cell]]))


def test_a_workbooks_merged_cells_notes_and_formulas(tmp_path):
    rows = [["prompt", "answer"], ["a", (12345, "0.00E+00"), None, "a note"], ["b"], [], ["c"], [None, None, "a note"]]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "a.xlsx", one=rows))
    book["one"].merge_cells("B2:B4")
    book.save(path)
    assert [(task["prompt"], task["answer"]) for task in read(path)] == [("a", "12345"), ("b", "12345"), ("c", "")]
    with pytest.raises(burnish.BurnishError, match="B2 holds a formula that was never computed"):
        read(workbook(path, one=[["prompt", "answer"], ["a", "=1+1"]]))


def test_a_verl_file_survives_pandas(tmp_path):
    prompt = [{"role": "system", "content": "Write '} {'."}, {"role": "user", "content": "q" * 80}]
    pandas.DataFrame([{"prompt": prompt, "reward_model": {"ground_truth": "7"}}]).to_parquet(tmp_path / "a.parquet")
    table = pandas.read_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv")
    for source in (table, tmp_path / "a.csv"):
        assert [(task["prompt"], task["answer"]) for task in read(source)] == [(prompt, "7")]


def test_mapped_names_reach_into_objects_and_columns(saved):
    data = {"columns": {"prompt": "Frage"}}
    assert [task["prompt"] for task in read(saved("a.json", '{"Frage": ["a", "b"]}'), data=data)] == ["a", "b"]
    assert read([{"prompt": "q", "m": {"x": None}}], data={"template": "{prompt}{m.x}"})[0]["prompt"] == "q"
    with pytest.raises(burnish.BurnishError, match=r"Did you mean m\.result\?"):
        read([{"prompt": "q", "m": {"result": 1}}], data={"columns": {"answer": "m.reslt"}})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("text,kind\na,instruction\nb,c\n", "line 1: this row is above the header"),
        ("prompt,answer\na,1\nTotal,1\n", "line 3: this may be a row of totals"),
    ],
)
def test_a_doubtful_reading_is_refused(text, words, saved, caplog):
    read(saved("clean.csv", "My tasks\n" + CSV))
    assert not caplog.text
    with pytest.raises(burnish.BurnishError, match=words):
        read(saved("a.csv", text))
    assert len(read(saved("a.csv", text), data={"skip_bad_rows": True})) == 1


def test_a_row_finds_its_domain_by_any_of_the_three_columns():
    domains = {"gsm8k": {}}
    assert len(read([{"prompt": "q", "domain": "algebra", "data_source": "gsm8k"}], domains=domains)) == 1
    with pytest.raises(burnish.BurnishError, match="its domain or tag or data_source is missing"):
        read([{"prompt": "q"}], domains=domains)
    with pytest.raises(burnish.BurnishError, match=r"is 'x', and no domain has that tag\. Add it to one's tags"):
        read([{"prompt": "q", "tag": "x"}], domains=domains)


def test_columnar_files_and_data_sets(tmp_path):
    table, data_set = pyarrow.Table.from_pylist(ROWS), datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(test=data_set.select([1]), train=data_set)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for name, writer in (("file.arrow", pyarrow.ipc.new_file), ("stream.arrow", pyarrow.ipc.new_stream)):
        with writer(tmp_path / name, table.schema) as file:
            file.write(table)
    splits.save_to_disk(tmp_path / "saved")
    files = [tmp_path / name for name in ("a.parquet", "file.arrow", "stream.arrow", "saved", "saved/train")]
    for source in (*files, data_set, data_set.with_format("numpy"), data_set.to_iterable_dataset(), lambda: data_set):
        assert read(source) == TASKS
    both = inputs(splits, eval={"tasks": splits})
    assert (len(both.train[0]), len(both.held_out[0]), read(f"{tmp_path}/saved@test")) == (1, 1, TASKS[1:])


def test_a_hub_name_gives_its_config_and_split(monkeypatch):
    def load_dataset(*arguments, split):
        asked.append((*arguments, split))
        return datasets.Dataset.from_list(ROWS)

    asked = []
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/name") == read("owner/name:main@test[:10]") == TASKS
    assert asked == [("owner/name", None, "train"), ("owner/name", "main", "test[:10]")]


def test_several_files_and_a_folder(saved, tmp_path, monkeypatch):
    files = [saved("all/1 a.csv", CSV), saved("all/2.jsonl", LINES[0])]
    for stray in ("README.txt", ".hidden.csv", "~$lock.xlsx"):
        saved(f"all/{stray}", "no tasks")
    toml = saved("run.toml", 'tasks = ["all/1 a.csv", "all/2.jsonl"]')
    flags = parse_flags(["--tasks", *map(str, files), "arithmetic"])
    monkeypatch.chdir(tmp_path / "all")
    assert flags[0] == ["arithmetic"]
    for source in (files, tmp_path / "all", "[12]*", read_layer(toml)["tasks"], flags[1]["tasks"]):
        assert read(source) == [*TASKS, TASKS[0]]


def test_a_folders_test_split_is_not_trained_on(saved, tmp_path):
    saved("all/train-0.csv", CSV), saved("all/test.jsonl", '{"prompt": "held"}')
    both = inputs(tmp_path / "all", eval={"tasks": tmp_path / "all"})
    assert [[row.task for row in sets[0]] for sets in (both.train, both.held_out)] == [TASKS, [{"prompt": "held"}]]


@pytest.mark.parametrize(
    ("train", "test"),
    [("training.csv", "testing.csv"), ("trainset.csv", "TestSet.csv"), ("train/test_a.csv", "test/train_a.csv")],
)
def test_a_split_is_known_by_its_other_names(train, test, saved, tmp_path):
    saved(train, "prompt\ntrained"), saved(test, "prompt\nheld")
    both = inputs(tmp_path, eval={"tasks": tmp_path})
    assert [[row.task["prompt"] for row in sets[0]] for sets in (both.train, both.held_out)] == [["trained"], ["held"]]


def test_no_task_file_of_a_folder_is_left_out_in_silence(saved, tmp_path):
    saved("licence-exam.csv", CSV), saved("more.txt", "q"), saved("old.xls", "q"), saved("LICENSE-MIT.txt", "no")
    with pytest.raises(
        burnish.BurnishError, match=r"not be read as tasks: more.txt, old.xls. .* as in (.*)\.$"
    ) as refusal:
        read(tmp_path)
    assert read(str(refusal.value).rpartition("as in ")[2].removesuffix(".")) == TASKS


ASKED = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("row", "data", "prompt", "answer"),
    [
        ({"problem": "q", "solution": "s", "answer": 0}, {}, "q", 0),
        ({"Problem": "q", "Ground Truth": "g", "solution": "s"}, {}, "q", "g"),
        ({"instruction": "q", "input": "i", "solution": "s"}, {}, "q\n\ni", "s"),
        ({"messages": json.dumps(ASKED), "answer": "a"}, {}, ASKED, "a"),
        ({"prompt": json.dumps([{"name": "n"} | ASKED[0]]), "answer": "a"}, {}, [ASKED[0] | {"name": "n"}], "a"),
        ({"prompt": repr(ASKED), "answer": "a"}, {}, ASKED, "a"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "a"}]}, {}, ASKED, "a"),
        ({"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "7"}, "data_source": "x"}, {}, ASKED, "7"),
        ({"Frage": "q", "m": {"x": 3}, "answer": 1}, {"columns": {"prompt": "frage", "answer": "m.x"}}, "q", 3),
        ({"prompt": "q", "answer": 1}, {"system": "s"}, [{"role": "system", "content": "s"}, *ASKED], 1),
        (
            {"prompt": "q", "s": "t", "system": "t", "answer": 1},
            {"columns": {"system": "s"}},
            [{"role": "system", "content": "t"}, *ASKED],
            1,
        ),
        ({"question": "{x}", "x": 2, "answer": 1}, {"template": "{prompt} {x} {{x}} {}"}, "{x} 2 {x} {}", 1),
        (
            {"text": "q", "answer": 1},
            {"template": r"{text} \boxed{answer} \boxed{{}}"},
            r"q \boxed{answer} \boxed{}",
            1,
        ),
        ({"prompt": ASKED, "answer": 1}, {"template": "{prompt}!"}, [{"role": "user", "content": "q!"}], 1),
    ],
)
def test_prompts_and_answers_are_found(row, data, prompt, answer):
    assert read([row], data=data) == [row | {"prompt": prompt, "answer": answer}]


@pytest.mark.parametrize("form", ["jsonl", "csv", "xlsx", "parquet", "data set"])
def test_rows_reach_the_template_unchanged_from_each_format(form, tmp_path):
    def conversation(arguments):
        return [{"role": "assistant", "content": "", "tool_calls": [{"arguments": arguments}]}, *ASKED]

    prompts, path = (
        [conversation({"z": 1, "a": None}), conversation({"z": "1", "b": [1.5, True]})],
        tmp_path / f"a.{form}",
    )
    typed = datasets.Features(prompt=datasets.List(datasets.Json()))
    data_set = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts], features=typed)
    as_text, sampler = pandas.DataFrame({"messages": map(json.dumps, prompts)}), Scripted()
    {
        "jsonl": lambda: path.write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts)),
        "csv": lambda: as_text.to_csv(path),
        "xlsx": lambda: as_text.to_excel(path),
        "parquet": lambda: data_set.to_parquet(path),
    }.get(form, list)()
    tasks = data_set if form == "data set" else path
    play(sampler, tasks=tasks, reward=in_turn(1), template="{{ messages | tojson }}", rollout={"groups": 2})
    assert sorted(sampler.prompts) == sorted(map(json.dumps, prompts))


def test_content_in_parts_is_written_as_its_text():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    play(sampler := Scripted(), tasks=[{"prompt": [{"role": "user", "content": parts}]}], reward=in_turn(1))
    assert sampler.prompts == ["<s><|user|>ab<|end|><|assistant|>"]
