import json
import random
import tracemalloc
from concurrent.futures import Future

import pytest

from tomlm.core.errors import TomlmError
from tomlm.serve.jobs.batch import answer_lines
from tomlm.serve.jobs.runner import open_job


def write_lines(path, count):
    path.write_text("".join(json.dumps({"n": n}) + "\n" * (1 + n % 2) for n in range(count)))
    return path


def shuffling(lines):
    """Finishes lines out of order, as an engine does."""
    chance, held = random.Random(0), []
    for line in lines:
        held.append({"line": line.number, "n": line.get("n"), "text": "é😀", "error": None})
        if len(held) == 4:
            yield held.pop(chance.randrange(4))
    yield from held


def run(source, output, work=shuffling, model="m"):
    with open_job(source, output) as job:
        return job.run({"model": model}, work, lambda tally: None)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def paths(tmp_path):
    return write_lines(tmp_path / "in.jsonl", 9), tmp_path / "out.jsonl"


def test_results_are_on_disk_as_they_finish(tmp_path):
    def stops_after_two(lines):
        yield from ({"line": next(lines).number} for _ in range(2))
        assert len(records(tmp_path / "out.jsonl")) == 2
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(write_lines(tmp_path / "in.jsonl", 5), tmp_path / "out.jsonl", stops_after_two)
    assert records(tmp_path / "out.jsonl") == [{"line": 1}, {"line": 2}]


def test_the_output_may_not_be_the_input(paths):
    source, link = paths
    before = source.read_bytes()
    link.symlink_to(source)
    for output in (source, link):
        with pytest.raises(TomlmError, match="would overwrite the input"):
            run(source, output)
    assert source.read_bytes() == before


def test_a_job_cut_at_any_byte_resumes_with_nothing_lost_or_doubled(paths):
    source, output = paths
    run(source, output)
    whole = output.read_bytes()
    for cut in range(1, len(whole) + 1):
        output.write_bytes(whole[:cut])
        tally = run(source, output)
        assert sorted(record["n"] for record in records(output)) == list(range(9))
        assert (tally.results, tally.resumed) == (9, whole[:cut].count(b"\n"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda source, output: write_lines(source, 10), "different input"),
        (lambda source, output: output.with_name("out.jsonl.job").unlink(), "no out.jsonl.job"),
        (lambda source, output: output.with_name("out.jsonl.job").write_text('{"format": 3}'), "in format 3"),
        (lambda source, output: output.write_text("notes\n"), "line 1: this is not a result"),
    ],
)
def test_a_job_resumes_only_its_own_output(paths, change, message):
    run(*paths)
    change(*paths)
    before = paths[1].read_bytes()
    with pytest.raises(TomlmError, match=message):
        run(*paths)
    assert paths[1].read_bytes() == before


def test_another_model_is_refused_until_the_output_is_deleted(paths):
    run(*paths)
    with pytest.raises(TomlmError, match="different model"):
        run(*paths, model="other")
    paths[1].unlink()
    assert run(*paths, model="other").results == 9


def test_two_jobs_cannot_share_an_output(paths):
    with open_job(*paths), pytest.raises(TomlmError, match="Another job"):
        run(*paths)


def test_an_output_that_cannot_be_written(paths):
    with pytest.raises(TomlmError, match=r"Cannot write .*No such file"):
        run(paths[0], paths[1] / "missing" / "out.jsonl")


def test_memory_does_not_grow_with_the_file(tmp_path):
    def answer(url, body):
        future = Future()
        future.set_result(body)
        return future

    def peak(count):
        source, output = tmp_path / f"{count}.in", tmp_path / f"{count}.out"
        source.write_text('{"url": "/", "body": {}}\n' * count)
        with open_job(source, output) as job:
            tracemalloc.start()
            for _ in ("run", "resume"):
                tally = job.run({}, lambda lines: answer_lines(lines, answer, window=8), lambda tally: None)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        assert tally.resumed == count
        return peak

    assert peak(3000) < peak(300) + 20_000


@pytest.mark.parametrize("count", [0, 3, 9, 20])
def test_an_input_that_changes_under_a_job_is_an_error_and_one_that_is_only_touched_is_not(paths, count):
    source, output = paths

    def rewriting(lines):
        for record in shuffling(lines):
            yield record
            write_lines(source, count)

    if count != 9:
        with pytest.raises(TomlmError, match="changed while"):
            run(source, output, rewriting)
        write_lines(source, 9)
    assert run(source, output, rewriting if count == 9 else shuffling).done == 9
