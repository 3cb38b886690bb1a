from concurrent.futures import Future

import pytest

from tomlm.core.errors import TomlmError
from tomlm.serve.jobs.batch import answer_lines, warn_of_repeated_ids
from tomlm.serve.jobs.reader import Line


def requests(count):
    return (Line(number, {"custom_id": number, "url": "/", "body": {}}) for number in range(1, count + 1))


def test_a_slow_request_holds_up_no_other_and_is_cancelled_with_the_job():
    futures = []

    def answer(url, body):
        futures.append(Future())
        if len(futures) == 3:
            futures[-1].set_exception(TomlmError("Too long."))
        elif len(futures) > 1:
            futures[-1].set_result({})
        return futures[-1]

    records = answer_lines(requests(100), answer, window=2)
    assert [(record["custom_id"], bool(record["error"])) for record in (next(records), next(records))] == [
        (2, False),
        (3, True),
    ]
    records.close()
    assert len(futures) == 3
    assert futures[0].cancelled()


def test_a_fault_of_the_engine_stops_the_job_and_spends_no_line():
    future = Future()
    future.set_exception(MemoryError())
    with pytest.raises(MemoryError):
        next(answer_lines(requests(2), lambda url, body: future, window=2))


@pytest.mark.parametrize("ids", [[], [None, None], ["1", 1, [1], "a"]])
def test_ids_that_differ_or_are_absent_get_no_warning(caplog, ids):
    warn_of_repeated_ids([Line(number, {"custom_id": id}) for number, id in enumerate(ids, 1)])
    assert not caplog.records
