import json
import random

import pytest

from tomlm.core.errors import TomlmError
from tomlm.serve.jobs import reader
from tomlm.serve.jobs.reader import InputFile

VALUES = [{"text": "café 😀 \u2028 \u0a0d"}, {"id": 2, "body": {"a": [1.5, None]}}]
LINES = [json.dumps(value, ensure_ascii=False) for value in VALUES]


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "mes données.jsonl"
        path.write_bytes(data)
        return list(InputFile(path))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end(read, encoding, end):
    lines = read(end.join(["", LINES[0], "  ", LINES[1]]).encode(encoding))
    assert [(line.number, line.value) for line in lines] == [(2, VALUES[0]), (4, VALUES[1])]


def test_files_that_were_joined_with_their_marks(read):
    assert [line.value for line in read(b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES))] == VALUES


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"null", "must be a JSON object"),
        (b'{"a": ', "not JSON"),
        (b'{"a": "caf\xe9"}', "Save the file as UTF-8"),
        (b'{"a": "\\ud800"}', "surrogate"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": 1e999}', "too large"),
        (b'{"a": ' + b"9" * 5000 + b"}", "too large"),
        (b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
        (b"[" * 9000, "nested|not JSON"),
        (b'{"a": "' + b"x" * 35_000 + b'"}', "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_spoils_only_itself(read, monkeypatch, bad, message):
    monkeypatch.setattr(reader, "MAX_LINE_CHARACTERS", 10_000)
    first, second, third = read(b"\n".join([LINES[0].encode(), bad, LINES[1].encode()]))
    assert (first.value, third.value, third.number) == (*VALUES, 3)
    with pytest.raises(TomlmError, match=message):
        raise second.value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\n \n", "only blank lines"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (json.dumps(VALUES, indent=2).encode(), "not JSONL"),
    ],
)
def test_files_that_are_not_jsonl(read, data, message):
    with pytest.raises(TomlmError, match=message):
        read(data)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(TomlmError, match="No such file"):
        InputFile(tmp_path / "missing")
    with pytest.raises(TomlmError, match="not a regular file"):
        InputFile(tmp_path)


def test_fuzzed_files_give_lines_or_a_tomlm_error(read):
    chance, kinds = random.Random(0), set()
    splices = [b"\n", b"\r", b"\0", b"\xff\xfe", b"\xfe\xff", b"\\u", b'"', b"{", b"[", b"\xd8", b"1e999", b""]
    for _ in range(600):
        data = bytearray("\n".join(LINES).encode(chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
        for _ in range(chance.randrange(1, 5)):
            start = chance.choice([0, chance.randrange(len(data) + 1)])
            data[start : start + chance.choice([0, 1, 3, 500])] = chance.choice([*splices, chance.randbytes(2)])
        try:
            kinds |= {type(line.value) for line in read(data)}
        except TomlmError:
            kinds.add(None)
    assert kinds == {dict, TomlmError, None}
