"""Makes a group's options the keyword arguments of a function, for `help` and type checkers too."""

import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast

from dinfer.options.declaring import Group, Option, declared

if TYPE_CHECKING:
    from dinfer.compiler.network import ModelSource

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options", bound=Group)
Result_co = TypeVar("Result_co", covariant=True)


class OnModel(Protocol[Keywords, Result_co]):
    def __call__(
        self, model: "ModelSource", *args: Keywords.args, **kwargs: Keywords.kwargs
    ) -> Result_co: ...


def with_keywords(
    group: Callable[Keywords, Options],
) -> Callable[[Callable[["ModelSource", Options], Result_co]], OnModel[Keywords, Result_co]]:
    """Turns `function(model, options)` into `function(model, *, an_option=..., another=...)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        own = inspect.signature(function)
        signature = own.replace(
            parameters=[own.parameters["model"], *inspect.signature(group).parameters.values()]
        )

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            return function(given.pop("model"), cast(Any, group)(**given))

        entries = (_entry(name, option) for name, option in declared(cast(Any, group)).items())
        call.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *entries])
        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
        call.__annotations__["return"] = signature.return_annotation
        return call

    return decorate


def _entry(name: str, option: Option) -> str:
    text = f"If False, {option.help[0].lower()}{option.help[1:]}" if option.default is True else option.help
    if not option.kind.is_plain:
        text += f" It is {option.kind.expected}."
    if option.unset:
        text += f" The default is {option.unset}."
    return textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
