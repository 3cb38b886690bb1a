"""The real hub client, against a hub that lives in this process."""

import errno
import hashlib
import json
import shutil

import httpx2 as httpx
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

import tomlm
from tests.gguf import files as gguf_files
from tests.support import tiny_checkpoint
from tests.support_text import open_frontend, write_tokenizer
from tests.tiny_drafters import MTP_LAYOUTS, tiny_drafter, tiny_with_mtp
from tomlm import TomlmError
from tomlm.core.options import CompileOptions
from tomlm.loading import hub
from tomlm.loading.locating import locate
from tomlm.loading.opened import DrafterChoice
from tomlm.loading.sources import open_model

COMMIT = "c" * 40
SHARD = safetensors.numpy.save({"weight": np.zeros((2, 3), np.float32)})
FILES = {
    "config.json": b"{}",
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"hello",
    "vocab.json": b"{}",
    "model.safetensors.index.json": json.dumps({"weight_map": {"weight": "model-1.safetensors"}}).encode(),
    "model-1.safetensors": SHARD,
    "consolidated.safetensors": SHARD,
    "pytorch_model.bin": b"pickle",
    "original/config.json": b"{}",
}


class Hub:
    def __init__(self):
        self.files = dict(FILES)
        self.commit = COMMIT
        self.failure = None
        self.requests = []

    def downloaded(self):
        whole = [request for request in self.requests if request.method == "GET" and "range" not in request.headers]
        return {request.url.path.split("/", 5)[5] for request in whole if "/resolve/" in request.url.path}

    def __call__(self, request):
        self.requests.append(request)
        if self.failure:
            return self.failure(request)
        if "/tree/" in request.url.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in self.files.items()
            ]
            return httpx.Response(200, json=entries)
        if request.url.path.startswith("/api/"):
            return httpx.Response(200, json={"id": "owner/model", "sha": self.commit})
        name = request.url.path.split("/", 5)[5]
        headers = {"X-Repo-Commit": self.commit}
        if name not in self.files:
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = self.files[name]
        headers |= {"ETag": hashlib.sha1(name.encode()).hexdigest(), "Content-Length": str(len(data))}
        return httpx.Response(200, headers=headers, content=data if request.method == "GET" else b"")


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Hub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(server)))
    yield server
    huggingface_hub.set_client_factory(default_client_factory)


def unreachable(request):
    raise httpx.ConnectError("Name or service not known")


def outline():
    return {name: (header.shape, header.dtype) for name, header in hub.fetch_headers("owner/model").items()}


def test_only_the_indexed_shards_and_the_files_we_read_are_fetched(server):
    folder = hub.fetch("owner/model")
    wanted = {
        "config.json",
        "tokenizer.json",
        "chat_template.jinja",
        "model.safetensors.index.json",
        "model-1.safetensors",
    }
    assert server.downloaded() == {path.name for path in folder.iterdir()} == wanted


def test_weights_in_the_caches_shared_store_are_found(server):
    """The client moves each large download there, unless the hub is a plain mirror."""
    folder = hub.fetch("owner/model")
    blob = (folder / "model-1.safetensors").resolve()
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="a" * 64, cache_dir=constants.HF_HUB_CACHE, expected_size=len(SHARD)
    )
    assert not blob.resolve().is_relative_to(folder.parents[1])
    assert outline() == {"weight": ((2, 3), np.float32)}


def test_a_second_fetch_asks_the_hub_nothing(server):
    folder = hub.fetch("owner/model")
    server.requests.clear()
    assert hub.fetch("owner/model") == hub.fetch(f"owner/model@{COMMIT}") == folder
    assert not server.requests


def test_another_programs_snapshot_is_completed_online_and_used_as_it_is_offline(server):
    for name in ("config.json", "tokenizer.json", "model.safetensors.index.json", "model-1.safetensors"):
        path = huggingface_hub.hf_hub_download("owner/model", name)
    server.failure = unreachable
    assert str(hub.fetch("owner/model") / name) == path
    server.failure = None
    assert (hub.fetch("owner/model") / "chat_template.jinja").read_text() == "hello"


def test_a_snapshot_that_another_program_chose_from_is_completed(server):
    huggingface_hub.snapshot_download("owner/model", ignore_patterns="*.jinja")
    assert (hub.fetch("owner/model") / "chat_template.jinja").read_text() == "hello"


def test_a_snapshot_of_only_a_tokenizer_is_not_blamed_for_an_unreachable_hub(server):
    huggingface_hub.hf_hub_download("owner/model", "tokenizer.json")
    server.failure = unreachable
    with pytest.raises(TomlmError, match="Check the connection"):
        hub.fetch("owner/model")


def test_the_vocabulary_is_fetched_only_without_a_tokenizer(server):
    del server.files["tokenizer.json"]
    assert (hub.fetch("owner/model") / "vocab.json").exists()


def test_a_tokenizer_may_come_from_a_repository_with_no_config(server, tmp_path):
    (tmp_path / "text").mkdir()
    server.files = {path.name: path.read_bytes() for path in write_tokenizer(tmp_path / "text").iterdir()}
    with open_frontend(tiny_checkpoint(), tokenizer="owner/model", kv_memory="1MiB") as frontend:
        assert frontend.has_chat_template
    server.requests.clear()
    assert (hub.fetch_tokenizer("owner/model") / "tokenizer.json").exists()
    assert not server.requests
    with pytest.raises(TomlmError, match=r"has no config\.json"):
        hub.fetch("owner/model")


def test_a_repository_with_no_tokenizer_is_named(server):
    server.files = {"README.md": b"Nothing."}
    with pytest.raises(TomlmError, match=r"has no tokenizer\.json"):
        tomlm.load(tiny_checkpoint(), tokenizer="owner/model")


def test_an_outline_is_the_same_with_and_without_the_weights(server):
    assert outline() == {"weight": ((2, 3), np.float32)}
    assert not any(name.endswith(".safetensors") for name in server.downloaded())
    hub.fetch("owner/model")
    server.failure = unreachable
    assert outline() == {"weight": ((2, 3), np.float32)}


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated. Accept its terms"),
        (401, "RepoNotFound", "Check its spelling"),
        (404, "RevisionNotFound", "no such revision"),
    ],
)
def test_refusals_say_what_to_do(server, status, code, message):
    server.failure = lambda request: httpx.Response(status, headers={"X-Error-Code": code})
    with pytest.raises(TomlmError, match=message):
        hub.fetch("owner/model")


def test_an_unreachable_hub_says_what_to_do(server, monkeypatch):
    server.failure = unreachable
    with pytest.raises(TomlmError, match=r"Name or service not known\. Check the connection"):
        hub.fetch("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TomlmError, match="HF_HUB_OFFLINE is set"):
        hub.fetch("owner/model")


@pytest.mark.parametrize(("absent", "message"), [("config", "has no config.json"), ("model", "reads only safetensors")])
def test_repositories_in_other_formats_are_named(server, absent, message):
    server.files = {name: data for name, data in FILES.items() if not name.startswith(absent)}
    with pytest.raises(TomlmError, match=message):
        hub.fetch("owner/model")


def test_an_index_cannot_name_a_file_outside_its_folder(server):
    server.files["model.safetensors.index.json"] = b'{"weight_map": {"weight": "../../../other.safetensors"}}'
    with pytest.raises(TomlmError, match="leads outside"):
        hub.fetch("owner/model")


def test_a_full_disk_is_foreseen_or_named(server, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    usage = shutil.disk_usage(".")._replace(free=len(SHARD) - 1)
    with monkeypatch.context() as patch, pytest.raises(TomlmError, match=r"MB is free.*HF_HOME"):  # noqa: PT012
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        hub.fetch("owner/model")
    monkeypatch.setattr(huggingface_hub.file_download, "http_get", full)
    with pytest.raises(TomlmError, match=r"disk filled up.*HF_HOME"):
        hub.fetch("owner/model")


def test_a_single_file_outranks_a_leftover_index(server):
    server.files["model.safetensors"] = SHARD
    hub.fetch("owner/model")
    assert {name for name in server.downloaded() if name.endswith(".safetensors")} == {"model.safetensors"}


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config.json": {"model_type": "albert"}}, "it is an encoder"),
        ({"config.json": {"model_type": "llama", "architectures": ["LlamaForTokenClassification"]}}, "next token"),
        ({"config.json": {"model_type": "llama", "quantization": {"bits": 1, "group_size": 64}}}, "MLX"),
        (
            {"config.json": {"model_type": "llama"}, "hf_quant_config.json": {"quantization": {"quant_algo": "W8A16"}}},
            "W8A16",
        ),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_are_fetched(server, files, reason):
    server.files |= {name: json.dumps(content).encode() for name, content in files.items()}
    with pytest.raises(TomlmError, match=reason):
        tomlm.load("owner/model")
    assert not any(name.endswith(".safetensors") for name in server.downloaded())


@pytest.mark.parametrize(
    ("name", "draft", "reason"),
    [
        ("llama", "mtp", "does not serve the spec 'llama'"),
        ("deepseek_v3", "mtp", "saved without multi-token prediction"),
        ("gpt_oss", "a drafter", "is for another target"),
    ],
)
def test_a_drafter_that_cannot_serve_is_refused_before_the_weights_are_fetched(server, name, draft, reason):
    publish_with_index(server, tiny_checkpoint(name))
    if draft != "mtp":
        draft = tiny_drafter("eagle3", name, layers={"vocab_size": 999})
    with pytest.raises(TomlmError, match=reason):
        tomlm.load("owner/model", draft=draft)
    assert not any(name.endswith(".safetensors") for name in server.downloaded())


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        *(pytest.param(name, marks=pytest.mark.full) for name in sorted(MTP_LAYOUTS.keys() - {"deepseek_v3"})),
    ],
)
def test_a_checkpoint_with_its_mtp_layers_is_fetched(server, name):
    publish_with_index(server, tiny_with_mtp(name))
    locate("owner/model", True, CompileOptions(), DrafterChoice("mtp", None))
    assert "model-1.safetensors" in server.downloaded()


def test_mtp_on_gguf_is_refused_before_the_hub_is_asked(server):
    with pytest.raises(TomlmError, match="reads no MTP layers"):
        tomlm.load("owner/model:Q4_K_M", draft="mtp")
    assert not server.requests


def publish_with_index(server, folder):
    shards = dict.fromkeys(safetensors.numpy.load_file(folder / "model.safetensors"), "model-1.safetensors")
    server.files["config.json"] = (folder / "config.json").read_bytes()
    server.files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()


def publish_gguf(server, folder):
    gguf_files.write_case(folder / "m-Q4_K_M.gguf", split_max_tensors=12)
    gguf_files.write(folder / "m-Q2_K.gguf", "rwkv7", {}, {})
    server.files = {f"sub/{path.name}": path.read_bytes() for path in folder.glob("*.gguf")}


def test_a_tag_fetches_every_part_of_one_gguf_model_and_only_once(server, tmp_path):
    publish_gguf(server, tmp_path)
    opened = open_model("owner/model:q4_k_m", CompileOptions())
    assert opened.model_type == "llama"
    assert server.downloaded() == {f"sub/m-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)}
    server.requests.clear()
    assert locate(f"owner/model:Q4_K_M@{COMMIT}", True) == locate("owner/model@main:Q4_K_M", True) == opened.folder
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/model", "Choose one, as in owner/model:Q2_K. It has Q2_K, Q4_K_M"),
        ("owner/model:Q8_0", "has no Q8_0"),
        ("owner/model:Q2_K", "has the architecture 'rwkv7'"),
    ],
)
def test_a_gguf_model_that_cannot_run_is_not_downloaded(server, tmp_path, name, message):
    publish_gguf(server, tmp_path)
    with pytest.raises(TomlmError, match=message):
        tomlm.load(name)
    assert not server.downloaded()


class PickledHub(Hub):
    """Its main revision has only a pickle, and a pull request adds safetensors."""

    def __init__(self, author, parent):
        super().__init__()
        self.author, self.parent = author, parent

    def __call__(self, request):
        path, converted = request.url.path, "d" * 40
        when = "2026-01-01T00:00:00.000Z"
        if path.endswith("/discussions"):
            proposal = {"title": "", "num": 7, "author": {"name": self.author}, "createdAt": when, "status": "open"}
            proposal |= {"isPullRequest": True, "repo": {"name": "owner/model", "type": "model"}}
            return httpx.Response(200, json={"discussions": [proposal], "count": 1, "start": 0})
        if "/commits/" in path:
            commit = {"authors": [], "date": when, "title": "", "message": ""}
            return httpx.Response(200, json=[commit | {"id": id} for id in (converted, self.parent)])
        self.commit = converted if "refs/pr/7" in path or converted in path else COMMIT
        self.files = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
        if self.commit == converted:
            self.files["model.safetensors"] = SHARD
        return super().__call__(request)


@pytest.mark.parametrize(
    ("author", "parent", "is_used"),
    [("SFconvertbot", COMMIT, True), ("SFconvertbot", "0" * 40, False), ("stranger", COMMIT, False)],
)
def test_pickled_weights_give_way_to_the_hubs_own_conversion_of_that_commit(server, author, parent, is_used):
    pickled = PickledHub(author, parent)
    server.failure = pickled
    if is_used:
        assert (hub.fetch("owner/model") / "model.safetensors").read_bytes() == SHARD
    else:
        with pytest.raises(TomlmError, match=r"only as a pickle.*\nhf download owner/model .* && python -c"):
            hub.fetch("owner/model")
    assert "pytorch_model.bin" not in pickled.downloaded()
