import pytest

from dinfer.serving.gateway.monitoring.failures import LastError

ON_AN_ENGINE = "Partition 0 of 'm' failed on litert"


@pytest.mark.parametrize(
    ("privacy", "text", "shown"),
    [
        (
            "numbers",
            f"{ON_AN_ENGINE}: /l.3/Div2 got -1.5e-07, 0x1f and [4].",
            f"{ON_AN_ENGINE}: /l.#/Div2 got #, # and [#].",
        ),
        ("text", f"{ON_AN_ENGINE}: cannot parse hunter2", f"{ON_AN_ENGINE}."),
        ("program", "hunter2 is no password", "The model's code answered with an error."),
    ],
)
def test_a_last_error_has_nothing_that_could_be_a_value(privacy, text, shown):
    assert LastError(0, "INTERNAL", text, was_admitted=True, is_passed_on=True).shown(privacy) == shown
