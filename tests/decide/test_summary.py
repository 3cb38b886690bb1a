import pytest

import tomlm

SCHEMA = {"properties": {"team": {"enum": ["a", "b", None]}}}


def decided(value, chance=1.0, **extra):
    """A record in which `value` has this probability."""
    name = value or "null"
    probabilities = {other: chance if other == name else (1 - chance) / 2 for other in ("a", "b", "null")}
    return {"fields": {"team": {"value": value, "probabilities": probabilities}}, **extra}


def test_counts_accuracy_the_majority_class_and_calibration_error():
    summary = tomlm.DecisionSummary(SCHEMA)
    for value, chance, right in [("a", 0.95, "a"), ("a", 0.95, "b"), ("b", 0.65, "b"), (None, 0.65, None)]:
        summary.add(decided(value, chance), {"team": right})
    summary.add(decided("a"))
    summary.add(decided(None, abstained=["team"]), {"team": "a"})
    # One bin is 0.45 too sure, and the other 0.35 too unsure.
    assert str(summary) == (
        "team: a 3, b 1, null 1; abstained on 1\n"
        "  accuracy 75.0% on 4 texts, majority class 50.0%, calibration error 0.400"
    )
    with pytest.raises(tomlm.TomlmError, match="'c' is not a choice"):
        summary.add(decided("a"), {"team": "c"})
    with pytest.raises(tomlm.TomlmError, match="its own schema"):
        summary.add({"fields": {"other": {}}})


def test_a_multi_select_field_is_right_if_its_whole_set_is():
    summary = tomlm.DecisionSummary({"properties": {"tags": {"type": "array", "items": {"enum": ["x", "y", "z"]}}}})
    record = {"fields": {"tags": {"value": ["x", "y"], "probabilities": {"x": 1, "y": 0.8, "z": 0.25}}}}
    summary.add(record, {"tags": ["y", "x"]})
    summary.add(record, {"tags": ["x"]})
    tags = summary.fields["tags"]
    assert (tags.counts, tags.accuracy, tags.calibration_error) == ({"x": 2, "y": 2, "z": 0}, 0.5, pytest.approx(0.1))


@pytest.mark.parametrize(
    ("values", "answers", "is_warned"),
    [
        ("a" * 9 + "b", None, True),
        ("a" * 8 + "bb", None, False),
        ("a" * 9, None, False),
        ("a" * 10, {"team": "a"}, False),
    ],
)
def test_a_label_that_swallows_the_texts_is_warned_of(caplog, values, answers, is_warned):
    summary = tomlm.DecisionSummary(SCHEMA)
    for value in values:
        summary.add(decided(value), answers)
    summary.warn()
    assert ("The field 'team' is 'a' for" in caplog.text) == is_warned
