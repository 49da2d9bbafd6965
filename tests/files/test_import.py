import json

import polars as pl
import pytest
from studies import lawful, read_json, write_json

ROWS = [
    {"id": "007", "text": 'She said "hot", then\nleft ', "size": 1.5, "hard": True},
    {"id": "b", "text": " café", "size": -2, "hard": False},
]


def imported(workspace, name, content, *options):
    """The items that the command wrote, or else its complaint."""
    file = workspace.root.parent / name
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    done = lawful(workspace, "import", file, "--name", "p", "--text", "text", *options)
    manifest = workspace.root / "manifests/p.prompts.json"
    if done.exit_code:
        assert (done.exit_code, manifest.exists(), name in done.output) == (2, False, True)
        return done.output
    return read_json(manifest)["items"]


@pytest.mark.parametrize("kind", ["csv", "tsv", "json", "jsonl", "parquet"])
def test_every_format_gives_the_same_items(workspace, tmp_path, kind):
    frame, file = pl.DataFrame(ROWS), tmp_path / f"p.{kind}"
    if kind in ("csv", "tsv"):
        frame.write_csv(file, separator="," if kind == "csv" else "\t")
    else:
        getattr(frame, "write_" + kind.replace("jsonl", "ndjson"))(file)
    assert imported(workspace, file.name, None) == [
        {"id": r["id"], "text": r["text"], "labels": {"hard": r["hard"], "size": r["size"]}}
        for r in ROWS
    ]


@pytest.mark.parametrize(
    "content",
    [
        "\ufefftext,size\r\na b,1.5\r\n",
        "text,size\ra b,1.5\r",
        "text;size\na b;1,5\n",
        "sep=;\ntext;size\na b;1,5\n",
        "My text\n\ntext,size\n\na b,1.5\n,\n",
        "Text, Size\na b, 1.5\n",
        ",text,size,\n0,a b,1.5,\n",
        "text,size\na b,\uff11.\uff15\n",
    ],
)
def test_csv_as_spreadsheets_save_it(workspace, content):
    item = {"id": "p0001", "text": "a b", "labels": {"size": 1.5}}
    assert imported(workspace, "p.csv", content) == [item]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "empty"),
        ("text\n", "no rows"),
        ("txet,a\nb,c\n", 'did you mean "txet"'),
        ("text,text\na,b\n", "twice"),
        ("text,size\na, b,1\n", "line 2 has 3 cells"),
        ('text,size\n"a,1\nb,2\n', "check the quotes"),
        ("text,size\n,1\n", "line 2: text has no text"),
        ("id,text\na,b\na,c\n", 'line 3: the id "a"'),
        ("text;size\na;1.234\n", "a decimal or thousands"),
        ('text,size\na,2\nb,"1,250.5"\n', 'line 3: size "1,250.5"'),
        ("text,size\na,2\nb,NaN\n", 'line 3: size "NaN"'),
        ("text,size\na,1.1\nb,1.10\n", 'the same number as "1.1"'),
        ("text\ncafé\n".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused(workspace, content, said):
    assert said in imported(workspace, "p.csv", content)


def test_codes_stay_text(workspace):
    items = imported(workspace, "p.csv", "text,zip,part,land\na,007,1,NA\nb,12,2b,NA\n")
    assert items[0]["labels"] == {"land": "NA", "part": "1", "zip": "007"}


@pytest.mark.parametrize("row", ["text ,yes,no\na, hot, cold", 'text, yes, no\na, " hot", " cold"'])
def test_answers_keep_their_spaces(workspace, row):
    (item,) = imported(workspace, "p.csv", row, "--positive", "yes", "--negative", "no")
    assert item["answers"] == {"positive": " hot", "negative": " cold"}


def test_one_column_of_tsv_may_hold_commas(workspace):
    assert imported(workspace, "p.tsv", "text\na, b\n")[0]["text"] == "a, b"


def test_nested_json_with_a_filter(workspace):
    cases = [{"text": "a", "use": "test", "terms": ["x"]}, {"text": "b", "use": "fit"}]
    document = json.dumps({"families": [{"family": f, "cases": cases} for f in ("f", "g")]})
    assert 'did you mean "test"' in imported(workspace, "p.json", document, "--where", "use=tests")
    items = imported(workspace, "p.json", document, "--where", "use=test", "--tracked", "terms")
    assert [(item["labels"], item["tracked"]) for item in items] == [
        ({"family": family, "use": "test"}, ["x"]) for family in ("f", "g")
    ]


def test_two_lists_need_a_choice(workspace):
    document = json.dumps({"a": [{"text": "x"}], "b": [{"text": "y"}]})
    assert "--items" in imported(workspace, "p.json", document)
    assert imported(workspace, "p.json", document, "--items", "b")[0]["text"] == "y"


def test_messages_need_chat(workspace):
    line = json.dumps({"text": (messages := [{"role": "user", "content": "Hi"}])})
    assert "chat" in imported(workspace, "p.jsonl", line)
    assert imported(workspace, "p.jsonl", line, "--render", "chat")[0]["messages"] == messages


def test_a_manifest_is_replaced_only_by_force(workspace, tmp_path):
    write_json(workspace.root / "manifests/p.prompts.json", "mine")
    (file := tmp_path / "p.csv").write_text("text\na\n")
    assert lawful(workspace, "import", file, "--name", "p", "--text", "text").exit_code == 2
    assert read_json(workspace.root / "manifests/p.prompts.json") == "mine"
    assert imported(workspace, "p.csv", None, "--force")[0]["text"] == "a"


@pytest.mark.parametrize(
    ("file", "options", "count"),
    [
        ("heldout-50", {"text": "text", "id": "slug", "tracked": "tracked"}, 50),
        ("development-122", {"text": "text", "where": {"shape": "ASSOCIATION"}}, 50),
        ("laws-960", {"text": "user"}, 960),
        ("laws-development-128", {"text": "user"}, 128),
        ("triplets-72", {"text": "stem"}, 72),
        ("grain-steering", {"text": "stem"}, 12),
    ],
)
def test_other_peoples_files(workspace, outside_data, file, options, count):
    path = outside_data / f"prompts/{file}.json"
    assert workspace.import_prompts(path, name="p", **options)["prompts"] == count
