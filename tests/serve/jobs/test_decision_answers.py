import pytest

from tomlm.core.errors import TomlmError
from tomlm.decide.fields import read_fields
from tomlm.serve.jobs.decision_answers import AnswerColumns
from tomlm.serve.jobs.reader import InputFile
from tomlm.serve.jobs.spreadsheet import CsvInput

FIELDS = read_fields(
    {
        "properties": {
            "ok": {"type": "boolean"},
            "size": {"enum": [1, 2.5, None]},
            "tags": {"type": "array", "items": {"enum": ["red", "blue"]}},
        }
    }
)
SHEET = "text;OK;Right size;tags;empty\na;TRUE;1,0;Blue, red;\nb; no ;null;[];\nc;;2,5;reed;\n"


def answers(tmp_path, *flags):
    (tmp_path / "in.csv").write_text(SHEET)
    source = CsvInput(tmp_path / "in.csv", "text")
    return list(map(AnswerColumns(source, FIELDS, flags).of, source))


def test_cells_are_read_as_people_write_them(tmp_path, caplog):
    assert answers(tmp_path, "ok", "size=right size", "Tags") == [
        {"ok": True, "size": 1, "tags": ["blue", "red"]},
        {"ok": False, "size": None, "tags": []},
        {"size": 2.5},
    ]
    assert "Left out 1 of the answers under 'Tags'. Line 4: 'reed' is not a choice" in caplog.text


def test_jsonl_values(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"ok": null, "size": null, "tags": ["red"]}\n{"ok": false}\n[\n')
    source = InputFile(tmp_path / "in.jsonl")
    found = map(AnswerColumns(source, FIELDS, list(FIELDS)).of, source)
    assert list(found) == [{"size": None, "tags": ["red"]}, {"ok": False}, {}]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["Right size"], "Say which one"),
        (["size=right sise"], "no column 'right sise'.*Right size"),
        (["sise=tags"], "no field 'sise'"),
        (["ok=tags"], "no right answers.*Line 2"),
        (["ok=empty"], "no right answers.*Add some"),
        (["ok", "ok=tags"], "two columns"),
    ],
)
def test_a_column_that_cannot_serve_is_refused(tmp_path, flags, cause):
    with pytest.raises(TomlmError, match=cause):
        answers(tmp_path, *flags)
