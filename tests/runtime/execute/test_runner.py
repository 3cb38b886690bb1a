"""The runner with a scheduler, and no engine around them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.runtime.toy import GREEDY, VOCAB, Toy, ask
from tomlm.core.contract.programs import Port
from tomlm.core.errors import TomlmError
from tomlm.core.kernels import graphs
from tomlm.runtime.execute import packing
from tomlm.runtime.execute.runner import ModelRunner
from tomlm.runtime.schedule.sampler_state import SamplerState
from tomlm.runtime.schedule.scheduler import Scheduler
from tomlm.runtime.schedule.step import PLAIN
from tomlm.runtime.schedule.work import WorkItem

PAGES = (16,)


def steps_of(compiled, *requests):
    """Yield the runner and each pending step."""
    runner, scheduler = ModelRunner(compiled, PAGES, VOCAB, lambda *progress: None), Scheduler(compiled.manifest, PAGES)
    for request in requests:
        length = len(request.prompt_ids) + request.max_new_tokens
        scheduler.add([WorkItem(request.prompt_ids, length, SamplerState.of(request, seed=0, sample=0))])
    while step := scheduler.plan(PLAIN):
        pending = runner.launch(step, {})
        for chunk, tokens in runner.collect(pending):
            scheduler.accept(chunk, tokens)
        yield runner, pending


def with_step(compiled, forward, inputs, outputs):
    """The model with another function for its steps, which has these ports too."""
    step = compiled.manifest.programs["prefill"]
    step = step.model_copy(update={"inputs": step.inputs | inputs, "outputs": step.outputs | outputs})
    programs = compiled.manifest.programs | {"prefill": step, "decode": step}
    manifest = compiled.manifest.model_copy(update={"programs": programs})
    functions = compiled.functions | {"prefill": forward, "decode": forward}
    return dataclasses.replace(compiled, manifest=manifest, functions=functions)


def with_more_ports(compiled):
    """The model takes a weight for each token, and also gives each token times its weight."""

    def forward(weights, adapters, cache, inputs):
        outputs, cache = compiled.functions["prefill"](weights, adapters, cache, inputs)
        return outputs | {"weighted": inputs["tokens"].astype(jnp.float32) * inputs["weights"]}, cache

    port = Port(per="token", dtype="float32")
    return with_step(compiled, forward, {"weights": port}, {"weighted": port})


def test_a_new_input_needs_one_source_and_a_new_output_stays_on_the_device(monkeypatch):
    halves = packing.InputSource(lambda chunks: [0.5 for chunk in chunks for _ in chunk.tokens])
    monkeypatch.setitem(packing.INPUT_SOURCES, "weights", halves)
    toy, prompt = Toy(), [3, 5, 7]
    prefill, *decodes = (pending.outputs for _, pending in steps_of(with_more_ports(toy.compiled), ask(prompt, 6)))
    assert all(isinstance(outputs["weighted"], jax.Array) for outputs in (prefill, *decodes))
    np.testing.assert_array_equal(prefill["weighted"][:4], [1.5, 2.5, 3.5, 0])
    assert [2 * outputs["weighted"].item() for outputs in decodes] == toy.greedy(prompt, 5)


def test_a_model_that_takes_positions_is_given_them_even_inside_a_burst():
    def forward(weights, adapters, cache, inputs):
        """The likeliest token is the position of the one before it."""
        return {"hidden": inputs["positions"].astype(jnp.float32)[:, None]}, cache

    compiled = with_step(Toy(table=np.eye(VOCAB)).compiled, forward, {"positions": Port(per="token")}, {})
    steps = [(pending.step, runner.collect(pending)) for runner, pending in steps_of(compiled, ask([9, 9, 9], 12))]
    assert [token.id for _, sampled in steps for _, (token,) in sampled] == list(range(2, 14))
    assert max(step.burst for step, _ in steps) > 1


def test_a_failed_step_is_retried_once_if_something_else_has_dropped_the_loops_from_graphs(monkeypatch):
    runner, error = ModelRunner(Toy().compiled, PAGES, VOCAB, lambda *progress: None), RuntimeError("CUDA graph")
    assert not runner.can_retry(error)
    monkeypatch.setattr(graphs, "graph_mode", lambda kernels: "no-loops")
    assert runner.can_retry(error)
    runner.reset(recompile=True)
    assert not runner.can_retry(error)


def test_an_input_with_no_source_is_refused_by_name():
    with pytest.raises(TomlmError, match="float32 input 'weights'"):
        next(steps_of(with_more_ports(Toy().compiled), ask([1], 1)))


def test_what_passes_from_step_to_step_stays_at_one_address():
    penalised = dataclasses.replace(GREEDY, frequency_penalty=1)
    addresses = []
    for runner, pending in steps_of(Toy().compiled, ask([1], 6, penalised), ask([2], 6)):
        arrays = runner._cache, runner._last_tokens, runner._count_table, runner._edits[pending.step.bucket.sequences]
        addresses.append([array.unsafe_buffer_pointer() for array in jax.tree.leaves(arrays)])
    assert addresses[1:] == [addresses[0]] * 3
