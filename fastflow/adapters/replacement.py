"""The subclass that takes a layer's place, and the swap itself."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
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

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not issubclass(cls.__bases__[-1], Replacement):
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
            self._review()

    def _review(self) -> None:
        """Follow a changed option, or else go back to the library's code."""
        with suppress(Exception):
            if not _overridden(self, self.options) and self.describe(self) == self._plan:
                return
        replacement = type(self)
        if restore(self):
            with suppress(Unsupported):
                replace(self, replacement)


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
    if names := _overridden(layer, vars(layer)):
        raise Unsupported(f"its method {names[0]} is overridden on the instance")
    try:
        with probing.isolated():
            plan = replacement.describe(layer)
            theirs, ours = (
                probing.results(partial(replacement.trial, stand_in(layer, kind, _plan=plan)))
                for kind in (type(layer), replacement)
            )
            same = probing.agree(ours, theirs)
    except Unsupported:
        raise
    except Exception as error:  # The library's code, of any version, and the user's have run.
        raise Unsupported(f"it could not be checked ({type(error).__name__}: {error})") from None
    if not same:
        raise Unsupported("its values or gradients differ from fastflow's")
    vars(layer)["_plan"] = plan
    layer.__class__ = replacement


def restore(layer: nn.Module) -> bool:
    """Undo `replace`, and say whether there was anything to undo."""
    if not isinstance(layer, Replacement) or "original" not in vars(type(layer)):
        return False
    del layer._plan
    layer.__class__ = layer.original
    return True


def stand_in(layer: nn.Module, kind: type, **attributes: Any) -> Any:
    """A shallow copy of another class, in which these attributes hide the layer's own."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(layer), **attributes)
    return twin


def _overridden(layer: nn.Module, names: Iterable[str]) -> list[str]:
    return [n for n in names if n in vars(layer) and callable(getattr(type(layer), n, None))]
