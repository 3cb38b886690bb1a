import contextlib
import csv
import json

import pytest
from typer.testing import CliRunner

from tests.support_text import tiny_frontend, tiny_model
from tomlm.cli import app, batch, decide
from tomlm.core.errors import TomlmError
from tomlm.serve.jobs.spreadsheet import CsvInput, carried, csv_bytes, written

CLEAN = 'id,text\n1,"café, ""au lait""\nplease"\n2,a; b\n'
SEMICOLONS = 'id;text\n1;"café, ""au lait""\nplease"\n2;"a; b"\n'
TEXTS = ['café, "au lait"\nplease', "a; b"]
SCHEMA = {"properties": {"ok": {"type": "boolean"}, "tone": {"enum": ["=gai", "+sévère"]}}}


def read(tmp_path, data, **options):
    (tmp_path / "in.csv").write_bytes(data)
    return list(CsvInput(tmp_path / "in.csv", "text", **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.replace("id,text", "ID, Text "),
        CLEAN.replace("\n2,", "\n\n,\n2,") + ",\n\n",
        "Tickets, by date;\n;\n" + SEMICOLONS,
        "Text;\n" + SEMICOLONS,
        "TEXT\n\n" + CLEAN,
        "Tickets, text, March\n" + SEMICOLONS,
        CLEAN.replace("\n2,", "\nid,text\n2,"),
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("d;", "d\t").replace(';"', '\t"'),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, saved, encoding):
    expected = [{"id": "1", "text": TEXTS[0]}, {"id": "2", "text": TEXTS[1]}]
    assert [line.value for line in read(tmp_path, saved.encode(encoding))] == expected


def test_a_lone_column_a_code_page_and_bad_rows(tmp_path):
    assert [line.get("text") for line in read(tmp_path, b'text\na, b\n"c; d"\n')] == ["a, b", "c; d"]
    assert [line.get("text") for line in read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252")] == TEXTS
    assert [line.get("text") for line in read(tmp_path, CLEAN.encode("utf-8-sig"), encoding="cp1252")] == TEXTS
    assert [line.get("text") for line in read(tmp_path, b"text,,\na,b,c\nd,text,f\ng,h,i\n")] == ["a", "d", "g"]
    ragged, empty, good = read(tmp_path, b"id,text\n1,a,b\n2\n3,c,\n")
    assert ("more cells" in str(ragged.value), "nothing under" in str(empty.value), good.number) == (True, True, 4)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not UTF-8"),
        (b"id;body\n1;a\n", r"no column 'text'.*\['id', 'body'\]"),
        (b"text,text\na,b\n", "2 columns"),
        (b'id,text\n1,"a\n2,b\n', "row 2.*quotation"),
        (b"id,text\n,\n", "no rows"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_cause(tmp_path, data, cause):
    with pytest.raises(TomlmError, match=cause):
        read(tmp_path, data)


def test_text_stays_text():
    assert [carried(cell) for cell in ("=1+1", " @a", "-a", "-1,5", "007")] == ["'=1+1", "' @a", "'-a", "-1,5", "007"]
    assert [written(cell) for cell in ("1-2", "007", "+1", "12", -1, True)] == ["'1-2", "'007", "'+1", "12", -1, "true"]
    assert [written(cell)[0] for cell in ("SEPT2", "1 May", "123456789012", "market2", "May")] == [*"'''mM"]


def test_numbers_have_a_decimal_comma_between_semicolons():
    sheets = [b"".join(csv_bytes([["a.b", 0.125, 3]], delimiter)).decode("utf-8-sig") for delimiter in ",;"]
    assert sheets == ["a.b,0.125,3\r\n", "a.b;0,125;3\r\n"]


def invoke(tmp_path, command, source, *arguments):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    arguments += ("--schema", tmp_path / "schema.json") if command == "decide" else ()
    result = CliRunner().invoke(app, [command, "llama", "-i", str(source), *map(str, arguments)])
    return result.exit_code, " ".join(result.stderr.split())


def test_decide_writes_a_sheet_with_the_other_columns_carried_through(tmp_path, monkeypatch):
    monkeypatch.setattr(decide, "open_frontend", lambda name, _: contextlib.nullcontext(tiny_frontend(name)))
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("Tone;Body\r\n=A1;Bad.\r\nx;\r\n", encoding="utf-8-sig")
    arguments = (tmp_path, "decide", source, "-o", output, "--text-column=body")
    assert invoke(*arguments)[0] == invoke(*arguments)[0] == 0
    header, good, bad = csv.reader(output.read_text("utf-8-sig").splitlines(), delimiter=";")
    expected = tiny_model().decide(SCHEMA, "Bad.").value
    assert header == ["Tone", "Body", "ok", "ok_margin", "tone_2", "tone_margin", "error"]
    assert good[:3] + good[4::2] == ["'=A1", "Bad.", json.dumps(expected["ok"]), f"'{expected['tone']}", ""]
    assert (bad[:-1], "nothing under 'Body'" in bad[-1]) == (["x", *[""] * 5], True)

    output.write_text("edited")
    assert "may hold your edits" in invoke(*arguments)[1]
    assert "different command, --text-column" in invoke(*arguments[:-1], "--text-column=tone")[1]
    assert "overwrite the input" in invoke(tmp_path, "decide", source, "-o", source, "--text-column=body")[1]


def test_a_resumed_sheet_is_debiased_abstains_and_is_summed_up_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(decide, "open_frontend", lambda name, _: contextlib.nullcontext(tiny_frontend(name)))
    source, output, records = tmp_path / "in.jsonl", tmp_path / "out.csv", tmp_path / "out.csv.jsonl"
    texts = ["Bad.", "Fine, thanks.", "No"]
    source.write_text("".join(json.dumps({"id": "007", "text": text, "OK": "yes"}) + "\n" for text in texts))
    decided = [each.fields["ok"] for each in tiny_model().decide_many(SCHEMA, texts, debias=True)]
    unsure, *sure = sorted(decided, key=lambda field: field.margin)
    least = (unsure.margin + sure[0].margin) / 2
    arguments = (tmp_path, "decide", source, "-o", output, "--min-margin", least, "--debias")
    assert invoke(*arguments)[0] == 0
    output.unlink()
    records.write_text(records.read_text().splitlines(keepends=True)[0])

    _, message = invoke(*arguments, "--answer-column", "ok")
    right = sum(field.value for field in sure)
    assert f"ok: true {right}, false {2 - right}; abstained on 1 accuracy {right / 2:.1%} on 2 texts" in message
    rows = csv.DictReader(output.read_text("utf-8-sig").splitlines())
    expected = [
        ("'007", "", True) if field is unsure else ("'007", json.dumps(field.value), False) for field in decided
    ]
    assert [(row["id"], row["ok"], "ok" in row["abstained"]) for row in rows] == expected
    assert "different set of options" in invoke(*arguments[:-1])[1]


@pytest.mark.parametrize("command", ["batch", "decide"])
@pytest.mark.parametrize("data", [CLEAN.encode(), b"PK\x03\x04\x14\0\xff", b'[{"text": "a"}]', b'{"prompt": "a"}'])
def test_the_wrong_kind_of_file_is_refused_before_the_model_loads(tmp_path, monkeypatch, command, data):
    monkeypatch.delattr({"batch": batch, "decide": decide}[command], "open_frontend")
    (tmp_path / "in").write_bytes(data)
    status, message = invoke(tmp_path, command, tmp_path / "in", "-o", tmp_path / "out")
    assert (status, "right file" in message, (tmp_path / "out").exists()) == (2, True, False)
