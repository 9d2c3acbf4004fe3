"""Makes a blocking and an async method from one that returns steps."""

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, overload

from intentcage.client.wire import Shield, Steps, drive

P = ParamSpec("P")
T = TypeVar("T")


class Method(Generic[P, T]):
    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]], shield: Shield) -> None:
        self.steps = steps
        self.shield = shield
        steps.__annotations__["return"] = get_args(steps.__annotations__["return"])[-1]  # as help() should show it

    if TYPE_CHECKING:

        @overload
        def __get__(self, twin: "Blocking", owner: object = None) -> Callable[P, T]: ...
        @overload
        def __get__(self, twin: "Awaiting", owner: object = None) -> Callable[P, Coroutine[Any, Any, T]]: ...
        @overload
        def __get__(self, twin: None, owner: object) -> Callable[..., Any]: ...
        @overload
        def __get__(self, twin: object, owner: object = None) -> Callable[P, object]: ...
        def __get__(self, twin: object, owner: object = None) -> object: ...


class Twin:
    """A subclass gets an ordinary function for each `Method` that it inherits."""

    @staticmethod
    def _bind(method: Method[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        for name in dir(cls):
            if isinstance(method := getattr(cls, name), Method):
                function = functools.wraps(method.steps)(cls._bind(method))
                function.__qualname__ = f"{cls.__qualname__}.{name}"
                setattr(cls, name, function)


class Blocking(Twin):
    @staticmethod
    def _bind(method: Method[..., Any]) -> Callable[..., Any]:
        return lambda *args, **keywords: drive(method.steps(*args, **keywords))


class Awaiting(Twin):
    @staticmethod
    def _bind(method: Method[..., Any]) -> Callable[..., Any]:
        from intentcage.client.twins import awaiting  # anyio is loaded only for those who use it

        async def call(*args: Any, **keywords: Any) -> Any:
            return await awaiting.drive(method.steps(*args, **keywords), method.shield)

        return call


def shielded(steps: Callable[Concatenate[Any, P], Steps[T]]) -> Method[P, T]:
    return Method(steps, Shield.WHOLE)


def may_ask(steps: Callable[Concatenate[Any, P], Steps[T]]) -> Method[P, T]:
    return Method(steps, Shield.AT_FIRST)


def cancellable(steps: Callable[Concatenate[Any, P], Steps[T]]) -> Method[P, T]:
    return Method(steps, Shield.NONE)
