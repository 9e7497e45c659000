"""The configs of the repository's ensembles, whose versions are empty folders."""

from tests.support.pipelines import ensemble, step
from tests.support.triton import listed

CASE, LATER_CASE, SCRIPT = (listed("input", name, 1, kind="STRING") for name in ("case", "later", "script"))
OPTIONAL_X = listed("input", "x", -1, "optional: true")
TEXT, Y = listed("output", "text", -1, kind="STRING"), listed("output", "y", 2)
ROWS = "max_batch_size: 4" + listed("input", "x", -1) + listed("output", "y", -1)
REQUESTS = listed("output", "requests", 1, kind="INT32")
STEPS_OF_A_SEQUENCE = "max_batch_size: 2" + listed("input", "x", 2)

SOUND = {
    "wrapped": ensemble(CASE + OPTIONAL_X + TEXT + Y, step("scripted", "case x", "text y")),
    "nested": ensemble(CASE + OPTIONAL_X + TEXT + Y, step("wrapped", "case x", "text y")),
    "chain": ensemble(
        CASE + LATER_CASE + TEXT,
        step("scripted", "case=later x=between", "text"),  # the order of steps means nothing
        step("scripted", "case", "y=between"),
    ),
    "with_a_tail": ensemble(
        CASE + TEXT + Y, step("scripted", "case", "y text=next"), step("scripted", "case=next", "text")
    ),
    "fork": ensemble(
        ROWS + listed("input", "other", -1) + REQUESTS,
        step("scale", "x", "y"),
        step("scale", "x=other", "requests"),
    ),
    "both_versions": ensemble(
        ROWS + listed("output", "first", -1) + REQUESTS,
        step("scale", "x", "y=first requests", version=1),
        step("scale", "x=first", "y"),
    ),
    "each_part": ensemble(
        SCRIPT + TEXT, step("parts", "script", "text=word"), step("scripted", "case=word", "text")
    ),
    "summed": ensemble(
        STEPS_OF_A_SEQUENCE + listed("output", "text", 1, kind="STRING"),
        step("running_sum", "x", "y=sum"),
        step("controlled", "x=sum", "text"),
    ),
}

# With what the refusal must name.
UNSOUND = {
    "missing_model": ("absent", ensemble(CASE + TEXT, step("absent", "case", "text"))),
    "missing_version": ("scripted", ensemble(CASE + TEXT, step("scripted", "case", "text", version=7))),
    "missing_input": ("scripted", ensemble(OPTIONAL_X + TEXT, step("scripted", "x", "text"))),
    "unknown_input": ("other", ensemble(CASE + TEXT, step("scripted", "case other=case", "text"))),
    "unknown_output": ("other", ensemble(CASE + TEXT, step("scripted", "case", "other=text"))),
    "unmade_output": ("y", ensemble(CASE + TEXT + Y, step("scripted", "case", "text"))),
    "other_type": (
        "between",
        ensemble(
            CASE + TEXT, step("scripted", "case", "y=between"), step("scripted", "case=between", "text")
        ),
    ),
    "other_shape": (
        "x",
        ensemble(CASE + listed("input", "x", [2, 2]) + TEXT, step("scripted", "case x", "text")),
    ),
    "two_makers": (
        "text",
        ensemble(CASE + TEXT, step("scripted", "case", "text"), step("wrapped", "case", "text")),
    ),
    "cycle": (
        "scripted",
        ensemble(CASE + TEXT, step("scripted", "case x=b", "y=a"), step("scripted", "case x=a", "y=b text")),
    ),
    "itself": ("itself", ensemble(CASE + TEXT, step("itself", "case", "text"))),
    "larger_batch": ("scale", ensemble(ROWS.replace("4", "8", 1), step("scale", "x", "y"))),
}

PARTS_AND_A_WHOLE = ensemble(
    SCRIPT + OPTIONAL_X + Y, step("parts", "script", "text=word"), step("scripted", "case=word x", "y")
)
ALL = (
    SOUND | {name: config for name, (_, config) in UNSOUND.items()} | {"parts_and_a_whole": PARTS_AND_A_WHOLE}
)
