"""The flags that are derived from the declarations in `dinfer.options`."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Annotated, Any, TypeVar, get_args

import typer
from typer.core import TyperCommand

from dinfer.errors import UsageError
from dinfer.options.declaring import Option, Section, declared
from dinfer.options.kinds import Unsuited
from dinfer.options.server import ServeOptions

Command = TypeVar("Command", bound=Callable[..., None])

_OPTIONS = declared(ServeOptions)


class OptionFlags:
    """The options that one command has. It takes them as `**given`, and gets their values from `read`."""

    def __init__(self, *names: str, **changes: Mapping[str, Any]) -> None:
        """`changes` has, by option, the fields of its declaration that are different in this command."""
        self._options = {
            name: replace(option, **changes.get(name, {}))
            for name, option in _OPTIONS.items()
            if name in names and option.kind.flag_type is not None
        }

    def add_to(self, **sections: Section) -> Callable[[Command], Command]:
        """`sections` places some of the command's own flags, which are otherwise among the common ones."""

        def decorate(command: Command) -> Command:
            derived = {name: _parameter(name, option) for name, option in self._options.items()}
            common = [derived.pop(n) for n, each in self._options.items() if each.section is Section.COMMON]
            own, placed = [], []
            for name, parameter in inspect.signature(command).parameters.items():
                if name in sections:
                    placed.append(_in_section(parameter, sections[name]))
                elif parameter.kind is not parameter.VAR_KEYWORD:
                    own.append(parameter)
            in_order = *common, *own, *derived.values(), *placed
            parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in in_order]
            command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            command.__annotations__ = {each.name: each.annotation for each in parameters}
            return command

        return decorate

    def read(self, given: Mapping[str, Any]) -> ServeOptions:
        """The options that the command lacks have their defaults."""
        return ServeOptions(**{name: _value(option, given[name]) for name, option in self._options.items()})


class SectionedCommand(TyperCommand):
    """Its help has the flags under headings. typer's own does so only with rich, which is slow."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", *Section)}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else Section.COMMON
            if row := parameter.get_help_record(ctx):
                rows[getattr(parameter, "rich_help_panel", None) or usual].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title])


def flag_of(name: str) -> Any:
    """One option's flag, for a command that has a parameter of its own for it."""
    return _flag(_OPTIONS[name])


def read_flag(name: str, given: Any) -> Any:
    return _value(_OPTIONS[name], given)


def _flag(option: Option) -> Any:
    return typer.Option(
        *option.flags.split(),
        metavar=option.kind.metavar,
        help=f"{option.help} [default: {option.unset}]" if option.unset else option.help,
        rich_help_panel=option.section,
    )


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind, default = option.kind, option.default
    if kind.flag_type is bool:
        default = False
    elif default is not None:
        default = kind.to_flag(default)
    value_type = kind.flag_type | None if default is None else kind.flag_type
    annotation: Any = Annotated[value_type, _flag(option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _in_section(parameter: inspect.Parameter, section: Section) -> inspect.Parameter:
    kind, shared = get_args(parameter.annotation)
    flag = copy(shared)
    flag.rich_help_panel = section
    return parameter.replace(annotation=Annotated[kind, flag])


def _value(option: Option, given: Any) -> Any:
    if given is None:
        return option.default
    if option.kind.flag_type is bool:
        return option.default != given  # a switch's flag turns it from its default
    try:
        return option.kind.check(option.kind.from_flag(given))
    except Unsuited as problem:
        raise UsageError(f"{option.flags.split()[-1]} takes {problem}.") from None
