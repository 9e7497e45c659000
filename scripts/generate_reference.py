"""Fills in the reference's generated parts from the code. With --check, fails if one is out of date."""

import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.reference.ops.aionnx_preview_training
import onnx.reference.ops.aionnxml
import typer
from onnx.reference.op_run import OpRun
from prometheus_client.core import Metric

from dinfer.cli.main import app
from dinfer.compiler.lowering import onnx_to_tosa, tflite_to_onnx, tflite_to_tosa
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.options.declaring import Section, declared
from dinfer.options.model import ModelOptions
from dinfer.runtime.wire.generated.control_pb2 import StatusReply
from dinfer.serving.gateway.monitoring.metrics import own_families
from dinfer.serving.gateway.monitoring.readings import Reading
from dinfer.serving.gateway.monitoring.triton_metrics import triton_families
from dinfer.serving.repository.own_config import APPLICABLE_KEYS
from dinfer_workers.backends.reference.kernel import kernel_table

PAGES = Path(__file__).resolve().parents[1] / "docs" / "reference"
PART = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def listed(names: Iterable[str]) -> str:
    return wrapped(quoted(sorted(names)))


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows)
    )
    return "\n".join([first, "|" + "---|" * len(heads), *rest])


def as_markdown(help_text: str) -> str:
    return re.sub(r"(?<![`\w-])(--?[a-zA-Z][\w-]*|\*)(?![^`]*`[ .,])", r"`\1`", help_text)


def flags() -> Iterator[str]:
    """A flag with the same help as in an earlier command is only named."""
    homes: dict[tuple[str, str], str] = {}
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        context, shared = typer.Context(command), dict[str, list[str]]()
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in Section}
        for parameter in sorted(command.params, key=lambda each: each.param_type_name != "argument"):
            if record := parameter.get_help_record(context):
                if (home := homes.setdefault(record, name)) == name or not parameter.opts[0].startswith("-"):
                    panel = parameter.rich_help_panel if name == "serve" else None  # only it needs headings
                    sections[panel or Section.COMMON].append(flag_row(*record))
                else:
                    shared.setdefault(home, []).append(parameter.opts[0])
        yield from (f"## `dinfer {name}`", wrapped(" ".join(command.help.split())))
        for title, rows in sections.items():
            if rows:
                yield table(("Flag" if title is Section.COMMON else title, "Meaning"), rows)
        for home, names in shared.items():
            yield wrapped(f"As in [`{home}`](#dinfer-{home}): {quoted(names)}.")
        if hidden := [each.opts[0] for each in command.params if getattr(each, "hidden", False)]:
            yield wrapped(f"These are accepted and do nothing: {quoted(hidden)}.")


def flag_row(spelling: str, help_text: str) -> tuple[str, str]:
    """Click ends the help with the default, the range and "required" in brackets."""
    text = " ".join(help_text.split())
    default = re.search(r"\[default: (.*?)(?:; [\d<=]*x[<>=\d]+)?\]", text)
    meaning = text.partition(" [")[0] if not text.startswith("[") else ""
    meaning += f" Default: {default[1]}." if default else ""
    return f"`{spelling.removesuffix(' <str>')}`", as_markdown(meaning.strip())


def keys() -> Iterator[str]:
    yield table(
        ("Key", "Value", "Flag"),
        (
            (
                f"`{name}`",
                re.sub(r"[{\[].*", r"`\g<0>`", option.kind.expected),
                f"`{option.flags.split()[0]}`",
            )
            for name, option in declared(ModelOptions).items()
            if option.kind.in_yaml
        ),
    )
    yield wrapped(
        f"A Python model takes only {quoted(APPLICABLE_KEYS['python'])}. "
        f"An ensemble takes only {quoted(APPLICABLE_KEYS['ensemble'])}."
    )


def metrics(families: Iterable[Metric], counter_suffix: str) -> Iterator[str]:
    rows = []
    for family in families:
        name = family.name + (counter_suffix if family.type == "counter" else "")
        labels = ",".join(family._labelnames)  # type: ignore[attr-defined]  # the library has no other way
        rows.append((f"`{name}{{{labels}}}`" if labels else f"`{name}`", family.type, family.documentation))
    yield table(("Series", "Type", "Meaning"), rows)


def limits_table(operators: Mapping[str, str]) -> str:
    """Operators with the same limits share a row."""
    sharing: dict[str, list[str]] = {}
    for name, limits in operators.items():
        if limits:
            sharing.setdefault(limits, []).append(f"`{name}`")
    return table(
        ("Operator", "Limits and notes"), ((", ".join(names), text) for text, names in sharing.items())
    )


def descendants(base: type[Any]) -> Iterator[type[OpRun]]:
    for child in base.__subclasses__():
        yield child
        yield from descendants(child)


def onnx_operators() -> dict[str, bool]:
    """For each that ONNX defines, whether onnx.reference has a class for it or can expand it into others."""
    classes = {(kind.op_domain, kind.__name__.partition("_")[0]) for kind in descendants(OpRun)}
    return {
        f"{op.domain}:{op.name}".lstrip(":"): (
            (op.domain, op.name) in classes or op.has_function or op.has_context_dependent_function  # type: ignore[attr-defined]
        )
        for op in onnx.defs.get_all_schemas()
    }


def tflite_kernels() -> Iterator[str]:
    kernels = kernel_table("tflite").operators()
    builtins = {name for name in vars(schema.BuiltinOperator) if name.isupper()}
    yield from (
        f"There are kernels for these {len(kernels)} operators:",
        listed(kernels),
        limits_table(kernels),
    )
    yield "These have no kernel:"
    yield listed(builtins - set(kernels) - {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"})


def onnx_kernels() -> Iterator[str]:
    own = kernel_table("onnx").operators()
    others = {name: is_supplied for name, is_supplied in onnx_operators().items() if name not in own}
    supplied = {name for name, is_supplied in others.items() if is_supplied}
    yield f"dinfer has its own kernels for {len(own)} operators that `onnx.reference` lacks, or runs badly:"
    yield from (listed(own), limits_table(own))
    yield f"`onnx.reference` supplies these {len(supplied)}. Options that it would get wrong are refused."
    yield from (listed(supplied), "These have no kernel:", listed(others.keys() - supplied))


def lowerings() -> Iterator[str]:
    yield from ("From TFLite to ONNX:", listed(tflite_to_onnx.LOWERING.rules))
    yield from ("From TFLite to TOSA:", listed(tflite_to_tosa.LOWERING.rules))
    yield from ("From ONNX to TOSA:", listed(onnx_to_tosa.LOWERING.rules))


def main() -> None:
    nothing = Reading(StatusReply(), (), (), {}, {})
    parts = {
        "flags": flags(),
        "keys": keys(),
        "metrics": metrics(own_families(nothing), "_total"),
        "triton-metrics": metrics(triton_families(nothing), ""),
        "tflite": tflite_kernels(),
        "onnx": onnx_kernels(),
        "lowerings": lowerings(),
    }
    for page in sorted(PAGES.glob("*.md")):
        text = page.read_text()
        current = PART.sub(lambda part: part[1] + "\n\n".join([*parts.pop(part[2]), part[3]]), text)
        if current != text and "--check" in sys.argv:
            sys.exit(f"docs/reference/{page.name} is out of date: run `make reference`.")
        if current != text:
            page.write_text(current)
    if parts:
        sys.exit(f"No page has a place for: {', '.join(parts)}.")


if __name__ == "__main__":
    main()
