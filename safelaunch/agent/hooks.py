"""Patching libraries when the script imports them, and stepping aside when a patch fails."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from safelaunch.agent.link import link
from safelaunch.protocol.process import FeatureFailed

Hook = Callable[[Any], None]


@contextmanager
def stepping_aside(feature: str) -> Iterator[None]:
    """Turn a failure in our own code into one line. Never put the user's code inside."""
    try:
        yield
    except Exception as error:
        link.notice(f"going on without {feature}: {type(error).__name__}: {error}")


@contextmanager
def all_or_none(feature: str) -> Iterator[None]:
    """For code that changes collectives or a checkpoint's contents, and so cannot step aside.

    If it fails, so does the attempt, and in the next one `link.is_off(feature)` on every rank.
    """
    try:
        yield
    except Exception as error:
        link.tell(FeatureFailed(feature, f"{type(error).__name__}: {error}"[:300]))
        raise


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route `owner.name(...)` through `wrapper(original, ...)` while the link is active.

    On a class, the wrapper's second argument is `self`, or `cls` for a class method.
    """
    original = getattr(owner, name)
    is_class_method = isinstance(owner, type) and getattr(original, "__self__", None) is owner
    if is_class_method:
        original = original.__func__

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not link.active:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if is_class_method else wrapped)


@contextmanager
def wrapped_for_now(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Like `wrap`, and undone on the way out."""
    before = vars(owner).get(name)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


class _HookingLoader:
    def __init__(self, loader: Any, run_hooks: Hook) -> None:
        self._loader = loader
        self._run_hooks = run_hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._run_hooks(sys.modules.get(module.__name__, module))


class _ImportWatcher:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks delegate as we do, and would call us back.
        if name not in self.hooks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _HookingLoader(spec.loader, functools.partial(self.run_hooks, name))
        return spec  # type: ignore[no-any-return]

    def run_hooks(self, name: str, module: ModuleType) -> None:
        for hook in self.hooks.pop(name, []):
            if link.active:
                with stepping_aside(f"a hook in {name}"):
                    hook(module)


_watcher = _ImportWatcher()


def on_import(module_name: str, hook: Hook) -> None:
    """Call `hook(module)` once the module has been imported, which may be now."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.hooks.setdefault(module_name, []).append(hook)
    if module_name in sys.modules:
        _watcher.run_hooks(module_name, sys.modules[module_name])
