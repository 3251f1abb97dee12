"""Data files as people save them give the clean file's documents, or a message with the file and the cause."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raybench import ConfigError
from tests.kit.workbench import write_lines
from tests.tasks.folder import documents, notices, planned, task, write

pytestmark = pytest.mark.usefixtures("tasks_in_process")

ROWS = [
    {"q": "Zip, please?", "a": "02134"},
    {"q": 'Say "é"\ntwice', "a": "18"},
    {"q": "2024-01-02", "a": "NA"},
    {"q": " 1.10 ", "a": "true"},
]
CSV = 'q,a\n"Zip, please?",02134\n"Say ""é""\ntwice",18\n2024-01-02,NA\n 1.10 ,true\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAME = {
    "plain.csv": CSV.encode(),
    "from excel.CSV": (CSV + ",\n,\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines.csv": ("\n,\n" + CSV + "\n").encode(),
    "unicode text.tsv": re.sub(r",(?! )(?<!1\.10,)", "\t", CSV).encode("utf-16"),
    "semicolons.csv": re.sub(r",(?! )", ";", CSV).replace('"Zip, please?"', "Zip, please?").encode(),
    "tabs.csv": re.sub(r",(?! )", "\t", CSV).encode(),
    "commas.tsv": CSV.encode(),
    "title.csv": ("Questions; all of them\n" + CSV).encode(),
    "title in a cell.csv": ("My questions,\n,\n" + CSV).encode(),
    "capitals.csv": CSV.replace("q,a", "Q ,A ").encode(),
    "joined.csv": CSV.replace("\n2024", "\nq,a\n2024").encode(),
    "total.csv": (CSV + "Total,2152\n").encode(),
    "x[1].jsonl": LINES.encode(),
    "set [v2]/a.jsonl": (LINES + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "list.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "lines.json": LINES.encode(),
    "list.jsonl": json.dumps(ROWS).encode(),
}


def contents(bench, path, **settings):
    return [json.loads(document.content) for document in documents(bench, dataset_data_files=str(path), **settings)]


@pytest.mark.parametrize("name", SAME)
def test_a_file_saved_another_way_has_the_same_cells(bench, name):
    task(bench)
    write_lines(bench.folder / "x1.jsonl", [{"q": "the wrong", "a": "file"}])
    (bench.folder / name).parent.mkdir(exist_ok=True)
    (bench.folder / name).write_bytes(SAME[name])

    assert contents(bench, name) == ROWS


def test_patterns_and_other_formats_work_in_a_folder_with_brackets(bench):
    task(bench)
    folder = bench.folder / "set [v2]"
    folder.mkdir()
    rows = ROWS[:2]
    for number, row in enumerate(rows):
        write_lines(folder / f"part{number}.jsonl", [row])
    pq.write_table(pa.Table.from_pylist(rows), folder / "x[1].parquet")
    (folder / "x[1].jsonl.gz").write_bytes(gzip.compress(LINES.encode()))

    assert contents(bench, folder / "part*.jsonl") == contents(bench, folder / "x[1].parquet") == rows
    assert contents(bench, folder / "x[1].jsonl.gz")[:2] == rows
    with pytest.raises(ConfigError, match=r"part\[1\].jsonl does not exist"):
        contents(bench, folder / "part[1].jsonl")


BAD = [
    ("a.csv", b"My questions\nx,y\nOne?,1\n", r"a.csv:2: this row has 2 cells.*Remove any title"),
    ("a.csv", b"x,a\nOne?,1\n", r"doc_to_text is 'q', which is no column.*a.csv has the columns 'x', 'a'"),
    ("a.csv", b"q;a\nOne?;1\nSource: a book\n", r"a.csv:3: this row has 1 cells, and the header 'q;a' has 2"),
    ("a.csv", b"q,a\nOne, two?,3\n", r"a.csv:2: this row has 3 cells"),
    ("a.csv", b"q,a,a\nOne?,1,2\n", r"two columns are called 'a'"),
    ("a.csv", b'q,a\n"One?,1\nTwo?,2\n', r"a.csv:2: not valid CSV"),
    ("a.csv", "q,a\nCafé?,1\n".encode("cp1252"), r"a.csv:2: not UTF-8"),
    ("a.csv", b"q,a\n", r"a.csv: the file has no rows"),
    ("a.jsonl", b'{"q": "1", "a": "1"}\n{"q": "2", "a": }\n', r"a.jsonl:2: not JSON"),
    ("a.json", b'{"data": [{"q": "1", "a": "1"}]}', r"a.json has the columns 'data'"),
    ("a.json", b"[" * 100_000, r"a.json: a value is nested too deeply"),
    ("a.xlsx", b"PK", r"a.xlsx: a spreadsheet cannot be read"),
    ("a.parquet", b"no", r"a.parquet cannot be read as parquet"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_file_that_cannot_be_read_as_meant_is_named_with_the_cause(bench, name, data, message):
    task(bench)
    (bench.folder / name).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        contents(bench, name)


def test_a_template_that_misses_a_column_names_the_file(bench):
    task(bench, doc_to_text="{{question}}")
    with pytest.raises(ConfigError, match=r"'question' is undefined.*qa.jsonl has the columns 'q', 'a'"):
        planned(bench)


def test_an_empty_prompt_or_target_gets_a_notice(bench):
    task(bench)
    (bench.folder / "a.csv").write_text("q,a\nOne?,1\nTotal,\n,3\n")
    found = notices(bench, dataset_data_files="a.csv")
    assert "the target is empty in 1 of 3 documents" in found and "the prompt is empty in 1 of 3" in found


def test_what_is_left_out_of_a_table_gets_a_notice(bench):
    task(bench)
    (bench.folder / "a.csv").write_text("Prices,\nq,a\nA pen?,2\nTea?,3\nTotal,5\n")
    found = notices(bench, dataset_data_files="a.csv")
    assert "'Prices' stands above the header" in found and "a.csv:5 is a row of totals" in found


@pytest.mark.parametrize("rows", [["Total,5", "Tea?,3"], ["sum,5", "sum,3"], ["Tea?,3", "Total,the whole"]])
def test_a_document_that_only_begins_like_a_total_is_kept(bench, rows):
    task(bench)
    (bench.folder / "a.csv").write_text("\n".join(["q,a", *rows]))
    assert [",".join(row.values()) for row in contents(bench, "a.csv")] == rows


def test_a_semicolon_in_a_name_does_not_split_a_header_with_commas(bench):
    task(bench)
    (bench.folder / "a.csv").write_text("q,a,notes; other\nOne?,1,x\n")
    assert contents(bench, "a.csv") == [{"q": "One?", "a": "1", "notes; other": "x"}]


def test_one_column_is_not_split_at_what_its_cells_hold(bench):
    task(bench, doc_to_target="{{q}}")
    (bench.folder / "a.csv").write_text("q\na; b\nq\nc; d\n")
    assert contents(bench, "a.csv") == [{"q": "a; b"}, {"q": "q"}, {"q": "c; d"}]


def test_json_values_keep_their_spelling_and_their_keys(bench):
    task(bench)
    rows = [
        {"q": "One?", "a": 18, "id": 1, "call": {"x": 1}, "weight": 1},
        {"q": "Two?", "a": 2.5, "id": "02", "call": {"y": [2]}, "weight": 0.5, "note": "late"},
    ]

    assert contents(bench, write_lines(bench.folder / "a.jsonl", rows)) == [
        rows[0] | {"a": "18", "id": "1", "note": None},
        rows[1] | {"a": "2.5"},
    ]


def test_a_task_that_counts_on_numbers_in_its_csv_gets_those_that_print_as_written(bench):
    (bench.tasks / "own.csv").write_text("x;y;a\n1;2;007\n3;4;7\n;;\n")
    own = {"dataset_path": "csv", "dataset_kwargs": {"data_files": "own.csv", "delimiter": ";"}}
    task(bench, **own, doc_to_text="{{x + y}}")
    assert [(doc.prompts[0].text, doc.target) for doc in documents(bench)] == [("3", "007"), ("7", "7")]

    task(bench, doc_to_choice=["no", "yes"])
    (bench.folder / "a.csv").write_text("q,a\n5,1\n")
    assert contents(bench, "a.csv") == [{"q": "5", "a": 1}]


@pytest.mark.slow
def test_the_sweeps_files_reach_a_task_that_is_a_class_or_has_a_stock_loader(bench):
    path = write_lines(bench.folder / "a.jsonl", [{"text": "The name is", "value": "Ada"}])
    assert [doc.target for doc in documents(bench, dataset_name="fda", dataset_data_files=path)] == ["Ada"]

    path = write_lines(bench.folder / "b.jsonl", [{"input": "Ada left.", "question": "Who?", "target": "Ada"}])
    found = documents(bench, dataset_name="babilong_qa1", dataset_data_files=path, num_fewshot=0)
    assert [doc.target for doc in found] == ["Ada"]


def test_a_task_past_a_limit_is_refused(bench):
    task(bench, repeats=10**9)
    with pytest.raises(ConfigError, match="limit of 100,000"):
        planned(bench)
    task(bench, repeats=10**5)
    with pytest.raises(ConfigError, match="limit of 5,000,000"):
        planned(bench, dataset_data_files=write_lines(bench.folder / "a.jsonl", ROWS * 100))
    merges = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(40))
    (bench.tasks / "qa.yaml").write_text("task: qa\nf: !function a.b\na0: &a0 {x: 1}\n" + merges)
    with pytest.raises(ConfigError, match=r"qa.yaml:\d+: more than the limit"):
        planned(bench)
    task(bench)
    for level in range(6):
        write(bench, f"g{level}", {"group": f"g{level}", "task": [f"g{level + 1}" if level < 5 else "qa"] * 30})
    with pytest.raises(ConfigError, match="more than the limit of 50,000 tasks"):
        planned(bench, dataset_name="g0")
