"""/v1/files and /v1/batches, through OpenAI's own client."""

import contextlib
import json
import types

import openai
import pytest

from tests.serve.http.loopback import serving
from tests.serve.http.process import KEY, Server, wait_for
from tests.serve.protocol.scripted import scripted
from tests.support_text import tiny_text_checkpoint
from tomlm.core.errors import TomlmError
from tomlm.serve.batches import files, store, worker
from tomlm.serve.batches.folder import MARKER, claim_data_folder

URL = "/v1/completions"


def request(id, url=URL, **body):
    return {"custom_id": str(id), "method": "POST", "url": url, "body": {"prompt": "Hi"} | body}


def upload(client, lines, **options):
    data = lines if isinstance(lines, bytes) else "".join(json.dumps(line) + "\n" for line in lines).encode()
    return client.files.create(file=("requests.jsonl", data), purpose="batch", **options)


def start(client, lines):
    return client.batches.create(input_file_id=upload(client, lines).id, endpoint=URL, completion_window="24h")


def ended(client, batch):
    return wait_for(lambda: (now := client.batches.retrieve(batch.id)).status in store.Ending.__args__ and now)


def records(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).text.splitlines()]


def scripted_service():
    service = scripted("ab")
    service.frontend.engine.manifest.buckets = [types.SimpleNamespace(sequences=1)]
    return service


@contextlib.contextmanager
def batch_server(folder, service=None, model="m"):
    service = service or scripted_service()
    with (
        claim_data_folder(folder),
        worker.BatchWorker(store.BatchStore(folder), service, {"model": model}) as batches,
        serving(service, KEY, batches=batches) as url,
        openai.DefaultHttpxClient(trust_env=False) as direct,
    ):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=direct)


@contextlib.contextmanager
def half_done(folder):
    """A server whose batch of five has one result, and waits for its engine."""
    service = scripted_service()
    engine = service.frontend.engine
    engine.by_token = True
    with batch_server(folder, service) as client:
        batch = start(client, map(request, range(5)))
        wait_for(lambda: len(engine._pending) == 6)
        for _ in range(3):
            engine.step()
        wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed == 1)
        assert engine.request.is_background
        yield client, batch


def test_a_batch_gives_files_of_results_and_of_errors(tmp_path):
    with batch_server(tmp_path) as client:
        lines = [request("a"), request("b", max_tokens="x"), None, request("c", "/v1/responses"), request("d")]
        batch = ended(client, start(client, lines))
        assert (batch.status, *batch.request_counts.model_dump().values()) == ("completed", 2, 3, 5)
        results = records(client, batch.output_file_id)
        assert {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in results} == {
            "a": "ab",
            "d": "ab",
        }
        assert [each["custom_id"] for each in records(client, batch.error_file_id)] == ["b", None, "c"]
        assert [each.purpose for each in client.files.list(limit=1, order="asc")] == ["batch", *["batch_output"] * 2]
        with pytest.raises(openai.BadRequestError, match="cannot be cancelled"):
            client.batches.cancel(batch.id)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").files.content(batch.output_file_id)
        with pytest.raises(openai.PermissionDeniedError):
            upload(client, lines, extra_headers={"Origin": "https://example.com"})
        assert all(client.files.delete(each.id).deleted for each in client.files.list(limit=1))
        with pytest.raises(openai.NotFoundError):
            client.files.retrieve(batch.output_file_id)
        assert [each.id for each in client.batches.list()] == [batch.id]
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == [f"{batch.id}.json", MARKER]


def test_cancelling_keeps_the_results_so_far(tmp_path):
    with half_done(tmp_path) as (client, running):
        with pytest.raises(openai.BadRequestError, match="is reading this file"):
            client.files.delete(running.input_file_id)
        for batch, results in ((start(client, [request(0)]), 0), (running, 1)):
            assert client.batches.cancel(batch.id).status == "cancelling"
            done = ended(client, batch)
            assert (done.status, done.request_counts.completed) == ("cancelled", results)
        assert [each["custom_id"] for each in records(client, done.output_file_id)] == ["0"]


@pytest.mark.parametrize(("model", "status", "results"), [("m", "completed", 5), ("another", "failed", 1)])
def test_a_restart_resumes_a_batch_only_with_the_same_model(tmp_path, model, status, results):
    with half_done(tmp_path) as (_, batch):
        pass
    with batch_server(tmp_path, model=model) as client:
        done = ended(client, batch)
        assert (done.status, "different model" in str(done.errors)) == (status, model != "m")
        assert [each["custom_id"] for each in records(client, done.output_file_id)] == list("01234"[:results])


def test_a_fault_of_the_engine_fails_a_batch_and_not_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0)
    service = scripted_service()
    service.frontend.engine.error = RuntimeError("secret")
    with batch_server(tmp_path, service) as client:
        (fault,) = ended(client, start(client, [request(0)])).errors.data
        assert (fault.code, "secret" in fault.message) == ("server_error", False)
        service.frontend.engine.error = None
        assert ended(client, start(client, [request(0)])).request_counts.completed == 1


def test_limits_and_unfit_files(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_REQUESTS", 2)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(files, "MAX_FILES", 5)
    unfit = {"not JSONL": b"a,b\n1,2", "limit of 2": [*map(request, "abc")], "same custom_id": [request(0)] * 2}
    with batch_server(tmp_path) as client:
        for cause, lines in unfit.items():
            (fault,) = ended(client, start(client, lines)).errors.data
            assert cause in fault.message
            assert str(tmp_path) not in fault.message
        for size in (1001, 100_000):
            with pytest.raises(openai.APIStatusError, match="413"):
                upload(client, b"x" * size)
        brief = upload(client, b"x", expires_after={"anchor": "created_at", "seconds": 3600})
        upload(client, b"x")
        with pytest.raises(openai.APIStatusError, match="Delete some files"):
            upload(client, b"x")
        monkeypatch.setattr(files, "now", lambda: brief.created_at + 3600)
        assert upload(client, b"x").bytes == 1


def test_a_folder_serves_one_server_and_one_format(tmp_path):
    with claim_data_folder(tmp_path), pytest.raises(TomlmError, match="Another server"), claim_data_folder(tmp_path):
        pass
    (tmp_path / MARKER).write_text('{"format": 99}')
    with pytest.raises(TomlmError, match="format 99"), claim_data_folder(tmp_path):
        pass


@pytest.mark.full
def test_a_batch_survives_kill_9_with_each_result_once(tmp_path):
    flags = [f"--data-dir={tmp_path}", "--max-sequences=1", "--max-step-tokens=8", "--kv-memory=1MiB"]
    lines = [request(n, max_tokens=1 + n % 9, seed=n, ignore_eos=True) for n in range(600)]
    with contextlib.closing(Server(tiny_text_checkpoint(), *flags)) as server:
        batch = start(server.client, lines)
        wait_for(lambda: server.client.batches.retrieve(batch.id).request_counts.completed > 20)
        server.process.kill()
    written = (tmp_path / "batches" / f"{batch.id}.jsonl").read_bytes().rpartition(b"\n")[0]
    assert 20 <= written.count(b"\n") < 599
    with contextlib.closing(Server(tiny_text_checkpoint(), *flags)) as server:
        done = ended(server.client, batch)
        assert (done.status, done.request_counts.completed, done.error_file_id) == ("completed", 600, None)
        assert server.client.files.content(done.output_file_id).content.startswith(written)
        results = records(server.client, done.output_file_id)
        assert sorted(int(each["custom_id"]) for each in results) == list(range(600))
        last = results[-1]
        direct = server.http.post(URL, json=lines[int(last["custom_id"])]["body"]).json()
        assert last["response"]["body"]["choices"] == direct["choices"]
