"""Many devices, simulated in one process, and many hosts, as processes on loopback."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import httpx2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from typer.testing import CliRunner

import tomlm
from tests.loading.test_lora import write_adapter
from tests.serve.http.loopback import serving
from tests.serve.http.process import PATIENCE_SECONDS, Server
from tests.support import GOLDENS, golden, tiny_checkpoint, tiny_compiled
from tests.support_text import open_frontend, tiny_text_checkpoint
from tests.tiny_drafters import tiny_drafter
from tomlm.authoring.compare import check_golden
from tomlm.cli import app
from tomlm.compiler.layers.blueprint import Blueprint
from tomlm.compiler.layers.branch import BranchSite
from tomlm.compiler.layers.branches.moe import Experts, Moe
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.plan.layer import LayerPlan
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch
from tomlm.runtime.execute.hosts import check_hosts_agree
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.speculation.costs import StepCost
from tomlm.serve.protocol import Service

full = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "tp", "ep"),
    [
        ("llama", 4, 1),  # More devices than KV heads.
        ("deepseek_v3", 2, 1),
        ("gpt_oss", 2, 2),
        pytest.param("pooling/mpnet", 2, 1, marks=full),
        *(pytest.param(*case, marks=full) for case in [("llama", 2, 1), ("gpt_oss", 1, 2), ("deepseek_v3", 1, 4)]),
        *(pytest.param(name, 4, 1, marks=full) for name in ("deepseek_v3", "qwen3_next", "gpt2", "olmo2", "bloom")),
    ],
)
def test_goldens(name, tp, ep):
    assert check_golden(GOLDENS / f"{name}.json", tp=tp, ep=ep) < 1e-3


@full
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafting_on_two_devices_changes_no_token(drafter):
    options = {"dtype": "float32", "kv_memory": "2MiB", "max_step_tokens": 32, "max_sequences": 8}
    request = {"max_new_tokens": 40, "temperature": 0, "ignore_eos": True, "logit_bias": {5: 6, 7: 6}}
    request |= {"frequency_penalty": 0.1}
    model, prompts = tiny_text_checkpoint(), [[5, 7, 9] * 4]
    with tomlm.load(model, **options) as plain:
        (expected,) = plain.generate(prompts, **request)
    with open_frontend(model, tp=2, draft="ngram" if drafter == "ngram" else model, **options) as drafting:
        if drafter == "model":  # It is the model itself, which would never pay.
            drafting.engine._loop.speculator.drafter.cost = StepCost(0, 0)
        (drafted,) = tomlm.Model(drafting).generate(prompts, **request)
    assert drafted.token_ids == expected.token_ids
    assert drafted.timings.accepted_tokens > 0


def test_penalties_on_two_devices_give_the_tokens_of_one():
    options = {"dtype": "float32", "kv_memory": "2MiB", "max_step_tokens": 8, "max_sequences": 1}
    request = {"max_new_tokens": 20, "temperature": 0, "ignore_eos": True, "logit_bias": {5: 20, 7: 20}, "n": 2}

    def generate(model, **penalties):
        return [each.token_ids for each in model.generate([[5, 7, 9]], **request, **penalties)]

    with tomlm.load(tiny_checkpoint(), **options) as one, tomlm.load(tiny_checkpoint(), tp=2, **options) as two:
        assert generate(two, frequency_penalty=2) == generate(one, frequency_penalty=2)
        assert set(generate(two, frequency_penalty=2)[0]) > {5, 7} >= set(generate(two)[0])


def test_each_device_holds_only_its_share():
    compiled = tiny_compiled("gpt_oss", tp=2, ep=2)
    manifest = compiled.manifest
    weights = Placement(manifest).weights(compiled.read_weight, lambda *progress: None)
    for name in ("layers.0.moe.experts.up", "layers.0.moe.experts.down"):
        held = [shard.data.nbytes for shard in weights[name].values.addressable_shards]
        assert held == [manifest.weights[name].nbytes // 4] * 4


@pytest.mark.parametrize("encoding", ["int4", pytest.param("fp8", marks=full)])
def test_an_adapter_on_quantised_weights_equals_one_device(tmp_path, encoding):
    config = golden("llama").config | {"intermediate_size": 128}  # Each device needs whole groups.
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_adapter(tmp_path / "adapter", tiny_checkpoint(), ["q_proj", "k_proj", "v_proj", "o_proj"])
    options = {"quantize": encoding, "random_weights": True, "max_adapters": 1, "adapter_rank": 4}

    def logprobs(tp):
        with tomlm.load(tmp_path, tp=tp, kv_memory="1MiB", max_step_tokens=8, max_sequences=1, **options) as model:
            score = functools.partial(model.generate, [*range(8)], max_new_tokens=0, logprobs=True)
            return np.array([score(adapter=each)[0].prompt_logprobs for each in (None, tmp_path / "adapter")])

    plain, adapted = expected = logprobs(1)
    assert np.abs(adapted - plain).max() > 0.01
    np.testing.assert_allclose(logprobs(2), expected, atol=1e-4)


def test_too_few_devices_is_an_error():
    with pytest.raises(tomlm.TomlmError, match="is 8, but JAX sees 4 devices"):
        tomlm.load(tiny_checkpoint("gpt_oss"), ep=8)


def test_gpus_of_different_generations_are_refused(monkeypatch):
    cards = [("RTX 4090", "8.9"), ("RTX 3060", "8.6")]
    devices = [types.SimpleNamespace(device_kind=kind, compute_capability=capability) for kind, capability in cards]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    with pytest.raises(tomlm.TomlmError, match=r"different generations \(RTX 4090, RTX 3060\)"):
        tomlm.load(tiny_checkpoint(), tp=2)


@pytest.mark.parametrize("favourites", [(0, 1), (7, 2), None], ids=["one device", "two devices", "spread"])
def test_skewed_routing_drops_no_token(favourites):
    """Expert `e` multiplies by 2 ** e, so each sum shows exactly which experts a token reached."""
    tokens, width, random = 100, 4, np.random.default_rng(0)
    plan = Moe(kind="moe", experts=8, active=2, width=width, gated=False, activation="x")
    devices, model = Devices(Kernels("cpu", "float32"), ep=4), ModelSettings(vocab=1, hidden=width, layers=1, context=1)
    layer = LayerPlan(layer={"blocks": ["moe"]}, branches={"moe": plan})
    blueprint = Blueprint(Experts(plan, BranchSite("moe", layer, model, devices, "float32")))
    chosen = np.array([favourites or random.permutation(8)[:2] for _ in range(tokens)], np.int32)
    x, eye = random.integers(1, 9, (tokens, width)).astype(np.float32), np.eye(width, dtype=np.float32)

    def on_device(up, down):
        batch = Batch.of(jnp.array([0, tokens]), jnp.array([tokens]), tokens, decoding=False)
        experts = blueprint.fill({"up": Matrix.plain(up), "down": Matrix.plain(down)})
        step = StepContext(devices, batch)
        return experts(jnp.asarray(x), jnp.asarray(chosen), jnp.ones((tokens, 2)), step)

    mesh, specs = Mesh(jax.devices(), ("ep",)), {"in_specs": PartitionSpec("ep"), "out_specs": PartitionSpec()}
    run = jax.jit(jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs))
    result = run(np.stack([eye * 2**expert for expert in range(8)]), np.stack([eye] * 8))
    np.testing.assert_array_equal(result, x * (2**chosen).sum(1, keepdims=True))


def on_two_hosts(*arguments, **options):
    statuses, outputs = start_two_hosts(*arguments, **options)
    assert statuses == [0, 0], outputs
    return [stdout for stdout, _ in outputs]


def host_flags():
    """All but the index, which comes next."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    return ["--max-step-tokens=16", "--coordinator", coordinator, "--hosts=2", "--host-index"]


def start_two_hosts(*arguments, only_second=(), rows=1):
    command = [sys.executable, "-m", "tomlm", *map(str, arguments), f"--max-sequences={rows}", *host_flags()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    commands = [*command, "0"], [*command, "1", *only_second]
    hosts = [subprocess.Popen(each, env=os.environ | {"TOMLM_THREADS": "1"}, **pipes) for each in commands]
    try:
        outputs = [host.communicate(timeout=240) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    return [host.returncode for host in hosts], outputs


def test_a_host_that_fails_does_not_leave_the_other_waiting():
    (first, second), outputs = start_two_hosts("run", tiny_checkpoint(), "--tp=2")
    assert "There is no prompt" in outputs[0][1]
    assert (first, second != 0) == (2, True)


@full
def test_hosts_with_caches_of_different_sizes_are_refused():
    arguments = ["run", tiny_checkpoint(), "--tp=2", "--prompt-ids=1,2", "--max-new-tokens=1", "--kv-memory=64KiB"]
    statuses, outputs = start_two_hosts(*arguments, only_second=["--kv-memory=16KiB"])
    assert 0 not in statuses
    assert any("different sizes of KV cache" in stderr for _, stderr in outputs), outputs


def test_hosts_whose_configs_differ_are_refused(monkeypatch):
    gathered = []

    def with_the_first_host(digests):
        gathered.append(digests)
        return np.stack([gathered[0], digests])

    monkeypatch.setattr("jax.experimental.multihost_utils.process_allgather", with_the_first_host)
    for _ in range(2):
        check_hosts_agree(tiny_compiled(), (4,), 256)
    with pytest.raises(tomlm.TomlmError, match="different models or configs"):
        check_hosts_agree(compile_model(tiny_checkpoint(rms_norm_eps=0.5)), (4,), 256)


@pytest.mark.parametrize(
    ("name", "axis"),
    [("gpt_oss", "ep"), pytest.param("llama", "tp", marks=full), pytest.param("deepseek_v3", "tp", marks=full)],
)
def test_run_on_two_hosts_matches_the_golden(name, axis):
    expected = golden(name)
    request = ["--prompt-ids", ",".join(map(str, expected.prompt_ids)), "--max-new-tokens", len(expected.greedy_ids)]
    request += ["--temperature=0", "--ignore-eos", "--logprobs"]
    first, second = on_two_hosts("run", tiny_checkpoint(name), f"--{axis}=2", *request)
    result = json.loads(first)
    assert (tuple(result["token_ids"]), second) == (expected.greedy_ids, "")
    logprobs = result["prompt_logprobs"] + result["token_logprobs"]
    np.testing.assert_allclose(logprobs, expected.prompt_logprobs + expected.greedy_logprobs, atol=1e-3)


@full
def test_a_drafter_on_two_hosts_gives_the_tokens_of_one_device_with_none():
    request = [
        "--prompt-ids=5,7,9",
        "--max-new-tokens=40",
        "--temperature=50",
        "--seed=1",
        "--ignore-eos",
        "--logprobs",
    ]
    first, _ = on_two_hosts("run", tiny_checkpoint(), "--tp=2", "--draft", tiny_drafter("dflash"), *request, rows=4)
    with tomlm.load(tiny_checkpoint(), max_step_tokens=8, max_sequences=1) as model:
        (expected,) = model.generate([[5, 7, 9]], max_new_tokens=40, temperature=50, seed=1, ignore_eos=True)
    assert tuple(json.loads(first)["token_ids"]) == tuple(expected.token_ids)
    assert json.loads(first)["timings"]["accepted_tokens"] > 0


def test_a_draft_model_is_refused_on_several_hosts():
    arguments = ["run", str(tiny_checkpoint()), "--draft", str(tiny_checkpoint()), "--prompt-ids=1", *host_flags(), "0"]
    assert "cannot run on several hosts" in CliRunner().invoke(app, arguments).output


@full
def test_batch_on_two_hosts_equals_one_device(tmp_path):
    folder, prompts = tiny_text_checkpoint(), ["a", "bb", "ccc", "dddd", "eeeee"]
    bodies = [{"prompt": prompt, "max_tokens": 5, "temperature": 0} for prompt in prompts]
    lines = [json.dumps({"custom_id": body["prompt"], "url": "/v1/completions", "body": body}) for body in bodies]
    refused = json.dumps({"url": "/nowhere", "body": {}})
    (tmp_path / "in.jsonl").write_text("\n".join(["null", *lines[:2], refused, *lines[2:]]))
    on_two_hosts("batch", folder, "--tp=2", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    texts = {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in records if each["response"]}
    with tomlm.load(folder, max_step_tokens=16, max_sequences=1) as model:
        expected = [each.text for each in model.generate(prompts, max_new_tokens=5, temperature=0)]
    assert (texts, len(records)) == (dict(zip(prompts, expected, strict=True)), 7)


@full
def test_two_hosts_serve_the_tokens_of_one_and_end_when_a_host_dies(tmp_path):
    folder, adapter = tiny_text_checkpoint(), tmp_path / "adapter"
    write_adapter(adapter, folder, ["q_proj", "v_proj"])
    flags = ["--tp=2", "--max-sequences=2", "--kv-memory=1MiB", f"--adapter=tuned={adapter}", *host_flags()]
    greedy = {"prompt": "Hello there", "max_tokens": 12, "temperature": 0}
    bodies = [
        greedy,
        greedy | {"model": "tuned"},
        greedy | {"prompt": "long " * 12, "echo": True, "logprobs": 1},
        greedy | {"temperature": 1, "seed": 3, "n": 2, "frequency_penalty": 1},
        greedy | {"regex": "[a-c]{3}[0-9]{4}"},
        greedy | {"regex": "ab[a-z]{8}", "stop": "b"},
    ]
    endless = greedy | {"max_tokens": 200, "ignore_eos": True, "stream": True, "n": 8}

    def texts(client):
        with ThreadPoolExecutor(len(bodies)) as pool:
            replies = pool.map(lambda body: client.post("/v1/completions", json=body).json(), bodies)
            return [[choice["text"] for choice in reply["choices"]] for reply in replies]

    with open_frontend(folder, max_step_tokens=16, max_sequences=2, kv_memory="1MiB") as frontend:
        service = Service(frontend, name="tiny", adapters={"tuned": adapter})
        with serving(service) as url, httpx2.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as client:
            expected = texts(client)
    assert expected[0] != expected[1]

    with subprocess.Popen([sys.executable, "-m", "tomlm", "serve", folder, *flags, "1"]) as follower:
        try:
            with contextlib.closing(Server(folder, *flags, "0")) as server:
                with server.post_and_leave("/v1/completions", endless) as connection:
                    connection.recv(1)
                    assert texts(server.http) == expected
                server.wait_until_idle()
                assert texts(server.http) == expected

                with server.http.stream("POST", "/v1/completions", json=endless) as stream:
                    lines = stream.iter_lines()
                    next(lines)
                    follower.kill()
                    assert "server_error" in "".join(lines)
                assert server.process.wait(PATIENCE_SECONDS) == 1
                assert "Host 1 has gone" in server.log
        finally:
            follower.kill()
