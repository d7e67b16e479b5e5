"""A package's public names, each imported when it is first used (PEP 562)."""

import sys
from collections.abc import Callable
from importlib import import_module


def names(package: str, **modules: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. Each keyword is a name, with the submodule that defines it."""
    loaded = vars(sys.modules[package])

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return loaded.setdefault(name, getattr(import_module(f"{package}.{modules[name]}"), name))

    return load, lambda: sorted({*loaded, *modules})
