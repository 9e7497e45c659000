"""An option is a field of a dataclass, which also knows its kind of value, its flags and its help."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

from dinfer.errors import UsageError
from dinfer.options.kinds import Kind, Unsuited

Value = TypeVar("Value")


class Section(StrEnum):
    """The headings of a command's help, in their order."""

    COMMON = "Options"
    PLANNING = "Planning"
    TUNING = "Measuring"
    SCHEDULING = "Batching and sequences"
    GENERATION = "Text generation"
    WORKERS = "Workers"
    CLUSTER = "Cluster"
    LIMITS = "Limits"
    SECURITY = "Security"
    MONITORING = "Monitoring"


@dataclass(frozen=True, kw_only=True)
class Option:
    default: Any
    kind: Kind
    help: str
    flags: str
    unset: str
    section: Section | None
    in_saved_plan: bool


def option(
    default: Value,
    kind: Kind,
    help: str,
    *,
    flags: str = "",
    unset: str = "",
    section: Section | None = None,
    in_saved_plan: bool = False,
) -> Value:
    """Declares a field of a group as an option.

    Args:
        help: For the flag and the argument alike. For a switch that is on, it says what turning it off does.
        flags: With spaces between them. The default is the name, or `--no-NAME` for a switch that is on.
        unset: What happens without the option, where the default value does not show it.
        section: Its heading in `--help`, if that is not its group's.
        in_saved_plan: Whether a saved plan has settled it, so that it cannot be given with one.
    """
    declaration = Option(
        default=default,
        kind=kind,
        help=help,
        flags=flags,
        unset=unset,
        section=section,
        in_saved_plan=in_saved_plan,
    )
    return field(default=default, metadata={Option: declaration})


@dataclass(frozen=True, kw_only=True)
class Group:
    """Options that one part of dinfer uses. That part's settings inherit them, and their checks."""

    SECTION: ClassVar[Section]

    def __post_init__(self) -> None:
        for name, declaration in declared(type(self)).items():  # type: ignore[arg-type]  # a class is hashable
            if (value := getattr(self, name)) is None and declaration.default is None:
                continue
            try:
                object.__setattr__(self, name, declaration.kind.check(value))
            except Unsuited as problem:
                raise UsageError(f"{name} must be {problem}.") from None

    @classmethod
    def of(cls, options: "Group", /, **others: Any) -> Self:
        """Its fields come from the options of the same names, unless they are among `others`."""
        return cls(**(cls.among(vars(options)) | others))

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those that it has fields for."""
        return {each.name: values[each.name] for each in fields(cls) if each.name in values}


@cache
def declared(group: type[Group]) -> Mapping[str, Option]:
    """Its options by name, each with its flags and its section filled in."""
    found = {}
    for each in fields(group):
        if declaration := each.metadata.get(Option):
            home: Any = next(base for base in group.__mro__ if each.name in inspect.get_annotations(base))
            flag = f"--{'no-' * (each.default is True)}{each.name.replace('_', '-')}"
            found[each.name] = replace(
                declaration, flags=declaration.flags or flag, section=declaration.section or home.SECTION
            )
    return found
