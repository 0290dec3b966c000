"""Each registered name resolves to its code, and appears in the help and in error messages."""

import pytest
from nets import command

from quantkit import QuantkitError, Recipe
from quantkit.backends.backend import Backend
from quantkit.recipe.registry import BACKENDS, OBSERVERS, STEPS, TASKS, resolve_entry
from quantkit.report.sentences import float_reason_text
from quantkit.targets.float_reasons import FloatReason
from quantkit.targets.plan import FusedOp


def test_every_entry_resolves():
    assert all(callable(resolve_entry(entry)) for entry in (OBSERVERS | STEPS).values())
    assert [resolve_entry(entry).name for entry in TASKS.values()] == list(TASKS)
    assert all(isinstance(resolve_entry(entry), Backend) for entry in BACKENDS.values())


def test_the_help_lists_every_name():
    text = command("calibrate", "--help").stdout + command("export", "--help").stdout
    assert [name for name in (*OBSERVERS, *STEPS, *TASKS, *BACKENDS) if name not in text] == []


@pytest.mark.parametrize(("option", "names"), [("observer", OBSERVERS), ("skip_steps", STEPS)])
def test_an_unknown_name_is_refused_with_the_choices(option, names):
    with pytest.raises(QuantkitError, match=".*".join(names)):
        Recipe(**{option: "other"})


def test_every_float_reason_has_a_sentence():
    texts = {float_reason_text(FusedOp((), None, reason, "Op")) for reason in FloatReason}
    assert len(texts) == len(FloatReason)
