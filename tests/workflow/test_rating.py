"""Blinded rating, from the packet to the verdict and the audit."""

import csv
import re
import shutil
from collections import Counter

import pytest
from studies import edit_json, lawful, read_json, snapshot, write_csv, write_study

from lawful_prereg import Workspace
from lawful_prereg.audit.rating import PACKET, build_packet, commitment, ids_by_text
from lawful_prereg.errors import InvalidInput, Refused
from lawful_prereg.seal.canonical import digest_bytes, pretty
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.store.records import Records

FAMILIES = ["bend", "crack", "melt", "rust", "wear"]
TEXTS = {
    (readout, family): f"words {7 * (5 * r + f) % 10}"
    for r, readout in enumerate(("direct", "jacobian"))
    for f, family in enumerate(FAMILIES)
}
KEY = {text: key for key, text in TEXTS.items()}
SOURCE = {
    "id": "d",
    "kind": "table",
    "columns": {"readout": "string", "family": "string", "text": "string"},
    "keys": {"readout": ["direct", "jacobian"], "family": FAMILIES},
}
RATING = {
    "id": "r",
    "kind": "rating",
    "sets": {"from": "d", "value": "text"},
    "by": ["readout", "family"],
    "truth": "family",
    "passes": 3,
}
VOTE = {"step": "vote", "by": ["set"], "confidence": "confidence"}
COMMON = {"role": "secondary", "from": "r", "value": "label", "unit": "set"}
ENDPOINTS = [
    COMMON
    | {"id": "accuracy", "over": "readout", "steps": [VOTE]}
    | {"statistic": {"method": "accuracy", "column": "family"}}
    | {"test": {"method": "permutation", "relabel": "family", "alternative": "greater"}},
    COMMON | {"id": "kappa", "statistic": {"method": "fleiss_kappa", "rater": "pass"}},
    COMMON
    | {"id": "between", "unit": "family", "statistic": {"method": "mean"}}
    | {"test": {"method": "sign_flip", "alternative": "greater"}}
    | {
        "steps": [
            VOTE,
            {"step": "indicator", "match": {"value": {"same_as": "family"}}},
            {"step": "contrast", "column": "readout", "high": "jacobian", "low": "direct"}
            | {"by": ["family"]},
        ]
    },
]


def draft(workspace, **changes):
    return write_study(workspace, "t", [SOURCE, RATING | changes], {"endpoints": ENDPOINTS})


def attach_source(workspace):
    rows = [{"readout": r, "family": f, "text": text} for (r, f), text in TEXTS.items()]
    workspace.attach("t", "d", write_csv(workspace.root.parent / "d.csv", rows))


@pytest.fixture
def sealed(workspace):
    workspace.freeze(draft(workspace))
    attach_source(workspace)
    return workspace


@pytest.fixture
def folder(sealed, tmp_path):
    assert lawful(sealed, "blind", "t", "r", tmp_path / "out").exit_code == 0
    return tmp_path / "out"


def label_of(text, number):
    """Right for the lens in two passes of three; always `bend` for the direct readout."""
    readout, family = KEY[text]
    return "bend" if readout == "direct" else "wear" if number == 3 else family


def answers(folder):
    with (folder / "ratings.csv").open(encoding="utf-8") as stream:
        return [
            row
            | {"label": label_of(row["text"], int(row["pass"])), "confidence": 0.5, "rater": "x"}
            for row in csv.DictReader(stream)
        ]


def salt_file(workspace):
    return workspace.root / ".lawful/t/r.1.salt"


def test_ratings_are_unblinded_scored_and_audited(sealed, folder, tmp_path):
    assert lawful(sealed, "audit", "t").exit_code == 0
    sealed.attach("t", "r", write_csv(tmp_path / "a.csv", answers(folder)))
    for row in sealed.rows("t", "r").iter_rows(named=True):
        assert row["label"] == label_of(TEXTS[row["readout"], row["family"]], row["pass"])
    found = sealed.analyze("t")["endpoints"]
    curve = [(point["estimate"], point["p"]) for point in found["accuracy"]["curve"]]
    assert curve == [(0.2, 1), (1, pytest.approx(1 / 120))]
    assert (found["between"]["estimate"], found["between"]["p"]) == (0.8, 1 / 16)
    votes = [Counter(label_of(text, number) for number in (1, 2, 3)) for text in KEY]
    agreed = sum(n * (n - 1) for vote in votes for n in vote.values()) / 60
    chance = sum((n / 30) ** 2 for n in sum(votes, Counter()).values())
    assert found["kappa"]["estimate"] == pytest.approx((agreed - chance) / (1 - chance))
    salt_file(sealed).unlink()
    sealed.bundle("t", tmp_path / "t.zip")
    assert lawful(sealed, "audit", tmp_path / "t.zip").exit_code == 0
    with pytest.raises(Refused, match="blind no longer"):
        sealed.blind("t", "r", tmp_path / "again")


def test_nothing_that_is_shared_gives_the_key_away(sealed, folder):
    passes, salt = read_json(folder / "packet.json")["passes"], salt_file(sealed).read_bytes()
    assert len({tuple(one["id"] for one in each["sets"]) for each in passes}) == 3
    assert all(sorted(one["text"] for one in each["sets"]) == sorted(KEY) for each in passes)
    assert all(sorted(each["labels"]) == FAMILIES for each in passes)
    assert not any(re.search(b"direct|jacobian", data) for data in snapshot(folder).values())
    files = snapshot(sealed.root) | snapshot(folder)
    assert [path for path, data in files.items() if data and salt in data] == [salt_file(sealed)]


def test_the_same_study_gets_other_ids_elsewhere(folder, tmp_path, sealed):
    other = type(sealed).init(tmp_path / "other")
    other.freeze(draft(other))
    attach_source(other)
    other.blind("t", "r", tmp_path / "theirs")
    ours, theirs = ({row["id"] for row in answers(f)} for f in (folder, tmp_path / "theirs"))
    assert not ours & theirs


def test_blinding_again_copies_the_packet_and_spares_filled_sheets(sealed, folder, tmp_path):
    before = snapshot(sealed.root)
    sealed.blind("t", "r", tmp_path / "copy")
    assert answers(tmp_path / "copy") == answers(folder)
    write_csv(folder / "ratings.csv", answers(folder))
    with pytest.raises(InvalidInput, match="may hold ratings"):
        sealed.blind("t", "r", folder)
    assert snapshot(sealed.root) == before


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows[1:], "1 frozen rows are missing"),
        (lambda rows: [*rows, rows[0]], "again"),
        (lambda rows: [rows[0] | {"label": "fire"}, *rows[1:]], 'label "fire"'),
        (lambda rows: [rows[0] | {"id": "s0"}, *rows[1:]], 'id "s0"'),
        (lambda rows: [rows[0] | {"confidence": 80}, *rows[1:]], "not in [0, 1]"),
        (lambda rows: [rows[0] | {"rater": ""}, *rows[1:]], "rater is empty"),
    ],
)
def test_a_bad_file_is_refused_whole_and_reveals_nothing(sealed, folder, tmp_path, spoil, message):
    before = snapshot(sealed.root)
    result = lawful(
        sealed, "attach", "t", "r", write_csv(tmp_path / "a.csv", spoil(answers(folder)))
    )
    assert result.exit_code == 2
    assert message in result.output
    assert not re.search("direct|jacobian", result.output)
    assert snapshot(sealed.root) == before


def test_the_order_is_source_then_packet_then_ratings(workspace, tmp_path):
    workspace.freeze(draft(workspace))
    with pytest.raises(Refused, match="is not sealed"):
        workspace.blind("t", "r", tmp_path / "out")
    with pytest.raises(InvalidInput, match="no rating"):
        workspace.blind("t", "d", tmp_path / "out")
    attach_source(workspace)
    with pytest.raises(Refused, match="lawful blind t r"):
        workspace.attach("t", "r", tmp_path / "d.csv")
    assert workspace.status("t")["studies"][0]["next"] == "lawful blind t r FOLDER"
    workspace.blind("t", "r", tmp_path / "out")
    assert workspace.status("t")["studies"][0]["next"] == "lawful attach t r FILE"


def test_a_lost_salt_costs_nothing_but_a_note(sealed, folder, tmp_path):
    ratings = write_csv(tmp_path / "a.csv", answers(folder))
    clone = Workspace(shutil.copytree(sealed.root, tmp_path / "clone"))
    salt_file(clone).unlink()
    clone.blind("t", "r", tmp_path / "again")
    for workspace in (sealed, clone):
        workspace.attach("t", "r", ratings)
    assert clone.rows("t", "r").equals(sealed.rows("t", "r"))
    audit = lawful(clone, "audit", "t")
    assert (audit.exit_code, "without the salt" in audit.output) == (0, True)


def test_sets_with_one_text_each_get_their_own_id_without_the_salt():
    sets = [{"id": name, "text": text} for name, text in zip("pqr", "aba", strict=True)]
    assert ids_by_text({"passes": [{"sets": sets}]}, ["b", "a", "a"]) == ["q", "p", "r"]


def test_amending_the_source_needs_a_new_packet(sealed, folder):
    path = sealed.root / "protocols/t.json"
    edit_json(path, lambda protocol: protocol["measurements"][0]["columns"].update(y="number"))
    sealed.amend("t", reason="Another column.")
    assert History(StudyPaths(sealed.root, "t")).lock.attempts["r"].number == 2


@pytest.mark.parametrize(
    ("forgery", "message"),
    [
        ("salt", "not the one that was committed"),
        ("swap", "not the packet that the records and the salt give"),
        ("text", "does not hold the sets"),
        ("unblinded", "exactly one packet"),
    ],
)
def test_the_audit_finds_a_forged_but_well_chained_ledger(sealed, forgery, message):
    history, texts = History(StudyPaths(sealed.root, "t")), list(TEXTS.values())
    records, lock = Records(history, "r"), history.lock
    texts = {"swap": texts[::-1], "text": ["a hint", *texts[1:]]}.get(forgery, texts)
    if forgery != "unblinded":
        packet = build_packet(lock, lock.measurement("r"), texts, "salt")
        records.blind(PACKET, pretty(packet), commitment("salt"))
    if forgery != "text":
        values = {"label": ["bend"] * 30, "confidence": [1.0] * 30, "rater": ["x"] * 30}
        records.attach(values, digest_bytes(b""), {}, "other" if forgery == "salt" else "salt")
    result = lawful(sealed, "audit", "t")
    assert result.exit_code == 3
    assert message in result.output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"by": ["family"]}, "has 2 values"),
        ({"truth": "famly"}, "no column"),
        ({"sets": {"from": "r", "value": "label"}}, "no measurement"),
        ({"passes": 2}, "greater than or equal to 3"),
    ],
)
def test_mistakes_are_found_before_the_freeze(workspace, changes, message):
    with pytest.raises(InvalidInput, match=message):
        workspace.check(draft(workspace, **changes))
