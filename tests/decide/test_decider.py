import concurrent.futures
import functools
import itertools
import json
import runpy
import sys
import threading
from typing import Literal

import numpy as np
import pydantic
import pytest
from safetensors.numpy import load_file

import tomlm
from tests.support_text import CHATML, tiny_text_checkpoint
from tomlm.decide import Decider
from tomlm.decide.fields import read_fields
from tomlm.decide.prompt import Prompt
from tomlm.options import DecideOptions

CITIES = ("new", "new york", "newark", "york", "yé")
TEXT = "A parcel from New York."
FLAG = {"properties": {"ok": {"type": "boolean"}}}


class Parcel(pydantic.BaseModel):
    city: Literal[CITIES] = pydantic.Field(description="Where from.")
    late: bool
    size: Literal[1, 10] | None
    tags: list[Literal["a", "b"]]


def checkpoint(name="llama"):
    return tiny_text_checkpoint(name, max_position_embeddings=2048)


@functools.cache
def roomy(name="llama"):
    return tomlm.load(checkpoint(name), kv_memory="16MiB")


def brute_force(score, model, context, openings, choices, **options):
    """Each whole reply goes through the model alone. At each token, its rivals are the other replies' tokens there."""
    prompt = Prompt(read_fields(Parcel.model_json_schema()), "", DecideOptions(**options))
    before = model._frontend.chat_template.render(prompt.messages(context))
    texts = [f"{before}{openings}{json.dumps(choice, ensure_ascii=False)}," for choice in choices]
    replies = [model._frontend.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    chances = [np.exp([0, *score(ids)]) for ids in replies]
    probabilities, masses = np.ones(len(choices)), np.ones(len(choices))
    for index, ids in enumerate(replies):
        for at in range(len(ids)):
            rivals = {r[at]: p[at] for r, p in zip(replies, chances, strict=True) if r[:at] == ids[:at]}
            probabilities[index] *= rivals[ids[at]] / sum(rivals.values())
            masses[index] = min(masses[index], sum(rivals.values()) if len(rivals) > 1 else 1)
    return probabilities, masses


def uncached(model):
    def score(ids):
        reused = model._frontend.engine.stats().reused_tokens
        (completion,) = model.generate([ids], max_new_tokens=0, logprobs=True)
        assert model._frontend.engine.stats().reused_tokens == reused
        return completion.prompt_logprobs

    return score


def assert_as_brute_force(model, score, **options):
    decision = model.decide(Parcel, TEXT, **options)
    for name, choices in (("city", CITIES), ("late", (True, False)), ("size", (1, 10, None))):
        field = decision.fields[name]
        expected, masses = brute_force(score, model, TEXT, f'{{"{name}": ', choices, **options)
        assert field.probabilities == pytest.approx(dict(zip(choices, expected, strict=True)), abs=1e-4)
        assert field.value == getattr(decision.value, name) == choices[expected.argmax()]
        assert field.margin == pytest.approx(np.diff(np.sort(expected))[-1], abs=2e-4)
        assert field.allowed_mass == pytest.approx(masses[expected.argmax()], rel=1e-3)
    tags = {t: brute_force(score, model, TEXT, f'{{"tags": {{"{t}": ', (True, False), **options)[0][0] for t in "ab"}
    assert decision.fields["tags"].probabilities == pytest.approx(tags, abs=1e-4)
    assert decision.value.tags == [tag for tag in "ab" if tags[tag] > 0.5]


@pytest.mark.parametrize(
    "name",
    ["llama", "gpt_oss", *(pytest.param(name, marks=pytest.mark.full) for name in ("deepseek_v3", "qwen3_next"))],
)
def test_probabilities_equal_brute_force(name):
    assert_as_brute_force(roomy(name), uncached(roomy(name)))


@pytest.mark.reference
def test_probabilities_equal_transformers_with_a_real_tokenizer():
    import torch
    import transformers

    torch.set_num_threads(1)  # Its spinning threads crawl on a busy machine.
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)

    def score(ids):
        with torch.no_grad():
            return reference(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()

    with tomlm.load(name, dtype="float32") as model:
        assert_as_brute_force(model, score, examples=[("From York.", {"city": "york", "tags": ["b"]})])


def test_a_dependent_field_is_scored_again_after_its_parents_final_value():
    model = roomy()
    overruled = not model.decide(Parcel, TEXT).value.late
    rule = tomlm.AtLeast(count=1, of={"late": overruled})
    decision = model.decide(Parcel, TEXT, depends_on={"city": "late"}, constraints=[rule])
    expected, _ = brute_force(uncached(model), model, TEXT, f'{{"late": {json.dumps(overruled)}, "city": ', CITIES)
    assert decision.value.late == overruled
    assert decision.fields["late"].margin < 0
    assert [*decision.fields["city"].probabilities.values()] == pytest.approx(expected, abs=1e-4)


def test_the_prior_is_subtracted():
    model = roomy()
    given, prior = (brute_force(uncached(model), model, text, '{"city": ', CITIES)[0] for text in (TEXT, ""))
    probabilities = model.decide(Parcel, TEXT, subtract_prior=True).fields["city"].probabilities
    assert [*probabilities.values()] == pytest.approx(given / prior / (given / prior).sum(), abs=1e-4)

    before = model._frontend.engine.stats().prompt_tokens
    again = model.decide(Parcel, TEXT, subtract_prior=True).telemetry
    assert model._frontend.engine.stats().prompt_tokens - before == again.prompt_tokens + again.scored_tokens


def test_debias_divides_by_what_texts_with_no_content_get():
    model = roomy()
    given, *priors = (
        brute_force(uncached(model), model, text, '{"city": ', CITIES, debias=True)[0]
        for text in (TEXT, "", "N/A", "[MASK]")
    )
    expected = given / np.prod(priors, axis=0) ** (1 / 3)
    probabilities = model.decide(Parcel, TEXT, debias=True).fields["city"].probabilities
    assert [*probabilities.values()] == pytest.approx(expected / expected.sum(), abs=1e-4)


def test_with_debias_the_prompt_does_not_depend_on_the_order_of_the_choices():
    def prompt(choices):
        noted = {"oneOf": [{"const": choice, "description": f"about {choice}"} for choice in choices]}
        properties = {"plain": {"enum": choices}, "noted": noted, "many": {"type": "array", "items": {"enum": choices}}}
        return Prompt(read_fields({"properties": properties}), "", DecideOptions(debias=True)).messages(TEXT)

    assert prompt(["b", "a", "c"]) == prompt(["c", "b", "a"])
    assert '- "plain"\n- "noted": One of "a" (about a), "b"' in prompt(["b", "a"])[0]["content"]


def test_a_prior_does_not_outlive_its_weights():
    def chance(model):
        return model.decide(FLAG, TEXT, debias=True).fields["ok"].probabilities[True]

    model, name = roomy(), "model.norm.weight"
    before, norm = chance(model), load_file(checkpoint() / "model.safetensors")[name]
    model.update_weights({name: np.zeros_like(norm)})  # Now every text gets the same probabilities.
    try:
        assert chance(model) == pytest.approx(0.5, abs=1e-6)
    finally:
        model.update_weights({name: norm})
    assert chance(model) == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize("options", [{"depends_on": {"sure": "ok"}}, {"debias": True}], ids=["waves", "priors"])
def test_an_update_in_the_middle_of_a_decision_waits_for_it(monkeypatch, options):
    model, name = roomy(), "model.norm.weight"
    schema = {"properties": {"ok": {"type": "boolean"}, "sure": {"type": "boolean"}}}
    engine, norm = model._frontend.engine, load_file(checkpoint() / "model.safetensors")[name]
    update = threading.Thread(target=model.update_weights, args=[{name: np.zeros_like(norm)}])
    score, probes = engine.score, itertools.count(1)

    def update_before_the_second_probe(probe):
        if next(probes) == 2:
            update.start()
            while update.is_alive() and not model._frontend.weights_lock._turnstile.locked():
                update.join(0.01)
        return score(probe)

    def chance():
        return model.decide(schema, TEXT, **options).fields["sure"].probabilities[True]

    monkeypatch.setattr(engine, "score", update_before_the_second_probe)
    try:
        during = chance()
        update.join()
        after = chance()
    finally:
        model.update_weights({name: norm})
    assert after == pytest.approx(0.5, abs=1e-6)
    assert during == pytest.approx(chance(), abs=1e-5)
    assert during != pytest.approx(after, abs=1e-4)


def test_weights_can_be_updated_between_the_decisions_of_many():
    model, name = roomy(), "model.norm.weight"
    decisions = model.decide_many(FLAG, ["a", "b", "c"])
    assert len(list(itertools.islice(decisions, 2))) == 2
    model.update_weights({name: load_file(checkpoint() / "model.safetensors")[name]})
    assert len(list(decisions)) == 1


def test_a_field_abstains_below_the_margin():
    class Aliased(pydantic.BaseModel, frozen=True):
        is_ok: bool = pydantic.Field(alias="ok")
        kind: Literal["k"]

    sure = roomy().decide(Aliased, TEXT)
    margin = sure.fields["ok"].margin
    assert roomy().decide(Aliased, TEXT, min_margin=margin * 0.9).abstained == ()
    unsure = roomy().decide(Aliased, TEXT, min_margin=(margin + 1) / 2)
    assert (unsure.abstained, unsure.value.model_dump()) == (("ok",), {"is_ok": None, "kind": "k"})
    assert unsure.fields["ok"].probabilities == pytest.approx(sure.fields["ok"].probabilities, abs=1e-5)
    assert unsure.to_dict()["value"] == {"ok": None, "kind": "k"}


def test_many_warns_when_one_label_swallows_the_texts_and_reads_on_after_an_error(caplog):
    decisions = roomy().decide_many(FLAG, [7, *"a" * 10])
    with pytest.raises(tomlm.TomlmError, match="must be a string"):
        next(decisions)
    assert len(list(decisions)) == 10
    assert "for 10 of 10 texts" in caplog.text


def test_many_equal_separate_calls_and_share_the_menu():
    model, texts = roomy(), [f"Parcel {'x' * n}" for n in range(6)]
    options = {"instructions": "Think of parcels.", "depends_on": {"size": "tags", "city": "size"}}
    together = list(model.decide_many(Parcel, iter(texts), **options))
    assert [decision.telemetry.contexts_per_pass for decision in together] == [1, 5, 5, 5, 5, 5]
    menu = together[0].telemetry.prompt_tokens - len(
        model._frontend.tokenizer.encode('<|im_end|>\n<|im_start|>assistant\n{"')
    )
    assert all(decision.telemetry.cached_tokens >= menu for decision in together[1:])
    for text, decision in zip(texts, together, strict=True):
        alone = model.decide(Parcel, text, **options)
        assert decision.value == alone.value
        for name, field in alone.fields.items():
            assert decision.fields[name].probabilities == pytest.approx(field.probabilities, abs=1e-5)


def test_500_contexts_in_a_pool_that_holds_8():
    texts = [f"{n:03}" for n in range(500)]
    last = roomy().decide(FLAG, texts[-1])
    tokens = last.telemetry.prompt_tokens + last.telemetry.scored_tokens
    (group,) = roomy()._frontend.manifest.cache_groups
    with tomlm.load(checkpoint(), kv_memory=(8 * group.pages_for(tokens) + 1) * group.page_bytes) as model:
        assert model._frontend.engine.capacity(tokens) == 8
        decisions = list(model.decide_many(FLAG, texts))
    assert len(decisions) == 500
    assert 1 < max(decision.telemetry.contexts_per_pass for decision in decisions) <= 8
    assert decisions[-1].fields["ok"].probabilities == pytest.approx(last.fields["ok"].probabilities, abs=1e-5)


def test_contexts_go_in_groups_when_their_forks_together_outgrow_the_context(monkeypatch):
    model, started = roomy(), []
    schema = {"properties": {"tags": {"type": "array", "items": {"enum": [*range(130)]}}}}

    def refuse(probe):
        started.append(probe)
        raise tomlm.TomlmError("Not run.")

    monkeypatch.setattr(model._frontend.engine, "score", refuse)
    assert len(list(itertools.islice(Decider(model._frontend, schema, DecideOptions()).outcomes("abcd"), 2))) == 2
    assert len(started) == 4


def test_work_that_nobody_will_read_is_cancelled(monkeypatch):
    model, unread = roomy(), concurrent.futures.Future()
    ways = iter([model._frontend.engine.score, model._frontend.engine.score, lambda probe: unread])
    monkeypatch.setattr(model._frontend.engine, "score", lambda probe: next(ways)(probe))
    assert len(list(itertools.islice(model.decide_many(FLAG, ["a", "b", "c"]), 2))) == 2
    assert unread.cancelled()


def test_contexts_are_taken_as_needed_and_a_bad_one_spoils_only_itself():
    model = roomy()
    texts = itertools.chain(["a", "x" * model._frontend.engine.max_context, 7, "\ud800"], itertools.repeat("b"))
    outcomes = itertools.islice(Decider(model._frontend, FLAG, DecideOptions()).outcomes(texts), 5)
    assert [isinstance(outcome, tomlm.TomlmError) for outcome in outcomes] == [False, True, True, True, False]


def test_255_choices_and_one():
    decision = roomy().decide({"properties": {"n": {"enum": [*range(255)]}, "k": {"const": "k"}}}, TEXT)
    assert sum(decision.fields["n"].probabilities.values()) == pytest.approx(1)
    assert decision.value["k"] == "k"
    assert roomy().decide({"properties": {"k": {"const": None}}}, TEXT).to_dict()["fields"] == {
        "k": {"value": None, "probabilities": {"null": 1}, "margin": 1, "allowed_mass": 1}
    }


def test_a_low_share_is_warned_of_once(caplog):
    assert all(d.fields["ok"].allowed_mass < 0.1 for d in roomy().decide_many(FLAG, ["a", "b"]))
    assert caplog.text.count("The choices of 'ok' got only") == 1


def test_reasoning_is_closed(monkeypatch, caplog):
    template = CHATML.replace("{{ message.content }}", "{{ '<think></think>' * loop.last }}{{ message.content }}")
    with tomlm.load(tiny_text_checkpoint(chat_template=template + "<think>"), kv_memory="1MiB") as model:

        def show(probe):
            raise tomlm.TomlmError(model._frontend.tokenizer.decode(probe.context_ids + probe.branches[0].ids, True))

        monkeypatch.setattr(model._frontend.engine, "score", show)
        with pytest.raises(tomlm.TomlmError, match=r'assistant\n<think></think>\{"ok": $'):
            model.decide(FLAG, TEXT)
    assert "never reads" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": [{"type": "at_least", "count": 3, "of": {"tags": ["a", "b"]}}]}, "No values"),
        ({"constraints": [{"type": "implies"}]}, "constraints.0.implies.when"),
        ({"depends_on": {"city": "late", "late": "city"}}, "circle"),
        ({"depends_on": {"city": "lat"}}, "Did you mean 'late'"),
        ({"examples": [("a", {"city": "paris"})]}, "'paris' is not a choice"),
        ({"examples": [("a", {"tags": "a"})]}, "give it a list"),
        ({"instructions": "a" * 3000}, "alone take 3,"),
        ({"min_margin": 30}, "min_margin: 30"),
        ({"instruction": "a"}, "Did you mean 'instructions'"),
        ({"chat_template_kwargs": {"messages": []}}, "not a template argument"),
    ],
)
def test_bad_options_are_refused_before_any_model_call(options, message):
    steps = roomy()._frontend.engine.stats().steps
    with pytest.raises(tomlm.TomlmError, match=message):
        roomy().decide_many(Parcel, [TEXT], **options)
    assert roomy()._frontend.engine.stats().steps == steps


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(checkpoint())])
    runpy.run_path("examples/decide.py")
    tickets = [json.loads(line) for line in capsys.readouterr().out.splitlines()[::2]]
    assert len(tickets) == 2
    assert all(ticket["products"] and (ticket["team"] == "billing" or not ticket["refund"]) for ticket in tickets)
