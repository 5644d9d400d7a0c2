"""The subclass that takes a layer's place, and the swap itself."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from fastflow.adapters import probing


class Unsupported(Exception):
    """A layer must stay as it is. The message is the reason that the report gives."""


class Replacement(nn.Module):
    """Mixed into a library's layer class, it overrides the methods that do the arithmetic.

    A layer changes only its ``__class__``, and gains a ``_plan``. The subclasses stand at module
    level under the library's own names, so pickle, deepcopy and ``repr`` work as before.
    """

    original: ClassVar[Any]
    """The library's class: the last base."""

    options: ClassVar[tuple[str, ...]] = ()
    """The attributes that the plan depends on, and the methods that it makes unused."""

    _plan: Any

    if TYPE_CHECKING:  # The library's attributes have no annotations.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """``type(layer)(...)`` builds one of the library's own layers."""
        self.__class__ = _plain(type(self))
        type(self).__init__(self, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "original") and not issubclass(cls.__bases__[-1], Replacement):
            cls.original = cls.__bases__[-1]
            cls.__name__ = cls.original.__name__

    @staticmethod
    def describe(layer: Any) -> Any:
        """The plan: what the overrides need to know of this layer, usually a `Transform`."""
        raise NotImplementedError

    @staticmethod
    def trial(layer: Any, probe: probing.Probe, inverse: bool) -> Iterable[Tensor]:
        """Give a `stand_in` the probe's conditioners, and return its results on random points."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "__class__" and name in self.options:
            # DataParallel assigns each submodule and buffer at every call, so be quick with those.
            with suppress(Exception):
                if isinstance(value, nn.Module | Tensor) and self.describe(self) == self._plan:
                    return
            review(self)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self.options:
            review(self)


def subclasses(
    module: dict[str, Any], mixins: dict[type, type[Replacement]]
) -> list[type[Replacement]]:
    """Define ``class Name(mixin, library.Name)`` for each pair, in a module's ``globals()``."""
    for original, mixin in mixins.items():
        name = original.__name__
        module[name] = type(name, (mixin, original), {"__module__": module["__name__"]})
    return [module[original.__name__] for original in mixins]


def replace(layer: nn.Module, replacement: type[Replacement]) -> None:
    """Swap a layer's class, if the two classes give it the same values and gradients."""
    if names := _overridden(layer):
        raise Unsupported(f"its method {names[0]} is overridden on the instance")
    vars(layer)["_plan"] = _checked_plan(layer, replacement)
    layer.__class__ = replacement


def review(layer: Replacement) -> None:
    """Follow a replaced layer's present options, or else go back to the library's code."""
    if not set(_overridden(layer)) & set(layer.options):
        with suppress(Unsupported):
            layer._plan = _checked_plan(layer, type(layer))
            return
    restore(layer)


def restore(layer: nn.Module) -> None:
    """Undo `replace`, if there is anything to undo."""
    if isinstance(layer, Replacement):
        del layer._plan
        layer.__class__ = _plain(type(layer))


def stand_in(layer: nn.Module, kind: type, **attributes: Any) -> Any:
    """A shallow copy with another class's methods, in which these attributes hide its own."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(layer), **attributes)
    for name in _overridden(layer):
        del vars(twin)[name]
    return twin


def number(value: object, name: str) -> float:
    """An option for a plan. A tensor won't do: it could be trained, loaded or changed in place."""
    if not isinstance(value, Real):
        raise Unsupported(f"its {name} is a {type(value).__name__}, and only a number is covered")
    return float(value)


def _checked_plan(layer: nn.Module, replacement: type[Replacement]) -> Any:
    try:
        with probing.isolated():
            plan = replacement.describe(layer)
            theirs, ours = (
                probing.results(partial(replacement.trial, stand_in(layer, kind, _plan=plan)))
                for kind in (replacement.original, replacement)
            )
            same = probing.agree(ours, theirs)
    except Unsupported:
        raise
    except Exception as error:  # The library's code, of any version, and the user's have run.
        raise Unsupported(f"it could not be checked ({type(error).__name__}: {error})") from None
    if not same:
        raise Unsupported("its values or gradients differ from fastflow's")
    return plan


def _plain(kind: type) -> type:
    """This class without fastflow. Parametrisations and FSDP derive their own from ours."""
    if not issubclass(kind, Replacement):
        return kind
    if "original" in vars(kind):
        return kind.original
    return type(kind.__name__, tuple(map(_plain, kind.__bases__)), dict(vars(kind)))


def _overridden(layer: nn.Module) -> list[str]:
    return [name for name in vars(layer) if callable(getattr(type(layer), name, None))]
