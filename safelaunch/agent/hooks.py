"""Checks each declared patch when the script imports its module, and applies those that fit."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from operator import attrgetter
from types import ModuleType
from typing import Any

from safelaunch.agent.features import best_effort, switch_off, switched_off
from safelaunch.agent.link import link
from safelaunch.agent.patches import Patch
from safelaunch.protocol import debug
from safelaunch.protocol.debug import log_swallowed

Hook = Callable[[Any], None]
Wrapper = Callable[..., Any]

found_targets: dict[Patch, str | None] = {}  # of the checked ones. None: nothing to patch
problems: dict[Patch, str] = {}  # of those that do not fit


def _refuse(patch: Patch, error: Exception) -> None:
    found_targets[patch], problems[patch] = None, f"{type(error).__name__}: {error}"
    name = f"{patch.module}.{patch.target}"
    debug.log(f"refused {name} for {patch.feature.name}", error)
    switch_off(patch.feature, f"{name} does not fit: {problems[patch]}")


def predates(patch: Patch) -> bool:
    """Whether the installed library is older than the patch's target."""
    if not patch.since:
        return False
    if (version := getattr(sys.modules.get(patch.library), "__version__", None)) is None:
        from importlib import metadata  # DeepSpeed sets its own only after its imports

        version = metadata.version(patch.library)
    return tuple(map(int, re.findall(r"\d+", version)[:2])) < patch.since


def _check_parameters(function: Any, expected: str) -> None:
    import inspect

    try:
        found = list(inspect.signature(getattr(function, "__func__", function)).parameters.values())
    except ValueError:  # written in C
        debug.log_swallowed()
        return
    if any(each.kind == each.VAR_POSITIONAL for each in found[:2]):
        return  # behind a decorator that hides them
    names, words = [each.name for each in found], expected.split()
    leading = [word for word in words if word != "..." and not word.endswith("=")]
    if (
        len(names) < len(leading)
        or any(word not in ("_", name) for word, name in zip(leading, names, strict=False))
        or any(word[:-1] not in names for word in words if word.endswith("="))
        or ("..." not in words and len(names) != len(words))
    ):
        raise TypeError(f"it takes ({', '.join(names)}), not ({', '.join(words)})")


def _find_target(patch: Patch, module: Any) -> str | None:
    for target in filter(None, (patch.target, patch.otherwise)):
        try:
            value = attrgetter(target)(module)
        except AttributeError:
            if target == (patch.otherwise or patch.target) and not predates(patch):
                raise
            debug.log(f"this version has no {patch.module}.{target}")
        else:
            if patch.parameters != "...":
                _check_parameters(value, patch.parameters)
            return target
    return None


def _check(patch: Patch) -> None:
    if patch not in found_targets and patch.module in sys.modules:
        try:
            found_targets[patch] = _find_target(patch, sys.modules[patch.module])
        except Exception as error:
            log_swallowed()
            _refuse(patch, error)


def _place(module_name: str, target: str) -> tuple[Any, str]:
    *path, name = target.split(".")
    return functools.reduce(getattr, path, sys.modules[module_name]), name


def _places(patch: Patch, on: Any = None) -> list[tuple[Any, str]]:
    """Each owner and name to patch. Empty if the feature is off or the module is not imported."""
    _check(patch)
    if (target := found_targets.get(patch)) is None or patch.feature in switched_off:
        return []
    debug.log(f"applying {patch.module}.{target} for {patch.feature.name}")
    owner, name = _place(patch.module, target)
    if patch.siblings:
        return [(owner, x) for x in vars(owner) if x.lstrip("_").startswith(patch.siblings)]
    return [(on if on is not None and isinstance(owner, type) else owner, name)]


def _wrapped(patch: Patch, owner: Any, name: str, wrapper: Wrapper) -> Any:
    """On a class, the wrapper's second argument is `self`, or `cls` for a class method."""
    original = getattr(owner, name)
    is_class_method = isinstance(owner, type) and getattr(original, "__self__", None) is owner
    if is_class_method:
        original = original.__func__

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # A module that is imported later may yet switch the feature off.
        if patch.feature in switched_off or not (link.active or patch.in_children):
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    if isinstance(vars(owner).get(name), staticmethod):
        return staticmethod(wrapped)
    return classmethod(wrapped) if is_class_method else wrapped


def apply(patch: Patch, wrapper: Wrapper) -> None:
    """Route the target's calls through `wrapper(original, ...)`, once its module is imported."""
    if patch.module not in sys.modules:
        _on_import(patch.module, lambda _: apply(patch, wrapper))
    for owner, name in _places(patch):
        setattr(owner, name, wrapped := _wrapped(patch, owner, name, wrapper))
        if patch.alias:
            setattr(*_place(patch.module, patch.alias), wrapped)


def _set_until_closed(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    if before is None:
        stack.callback(delattr, owner, name)
    else:
        stack.callback(setattr, owner, name, before)


@contextmanager
def patched(patch: Patch, wrapper: Wrapper, on: Any = None) -> Iterator[None]:
    """Like `apply`, for a while. `on` is an instance or a subclass, in place of the class."""
    with ExitStack() as stack:
        for owner, name in _places(patch, on):
            _set_until_closed(stack, owner, name, _wrapped(patch, owner, name, wrapper))
        yield


@contextmanager
def replaced(patch: Patch, value: Any) -> Iterator[None]:
    """Like `patched`, for a target that is no function."""
    with ExitStack() as stack:
        for owner, name in _places(patch):
            _set_until_closed(stack, owner, name, value)
        yield


def function_of(patch: Patch) -> Any:
    return attrgetter(patch.wrapper or patch.run)(import_module(f"{__package__}.{patch.home}"))


def _patch_module(patches: Sequence[Patch], _: ModuleType) -> None:
    for patch in patches:  # all of them first, so that no feature is left half applied
        _check(patch)
    for patch in patches:
        try:
            if patch.wrapper:
                apply(patch, function_of(patch))
            elif patch.run:
                for owner, name in _places(patch):
                    function_of(patch)(getattr(owner, name))
        except Exception as error:
            log_swallowed()
            _refuse(patch, error)


def _refuse_missing_modules(patches: Sequence[Patch], library: ModuleType) -> None:
    """A module that has been renamed is never imported, and so would never be checked."""
    folders = list(filter(os.path.isdir, getattr(library, "__path__", ())))
    if not (folders and hasattr(library, "__version__")):  # as a script's own `datasets` folder
        return
    for patch in patches:
        stems = (os.path.join(folder, *patch.module.split(".")[1:]) for folder in folders)
        paths = (stem + suffix for stem in stems for suffix in (".py", "", ".pyc"))
        if not (patch.module in sys.modules or any(map(os.path.exists, paths)) or predates(patch)):
            _refuse(patch, ModuleNotFoundError(f"No module named {patch.module!r}"))


def install(patches: Iterable[Patch]) -> None:
    by_library: dict[str, list[Patch]] = {}
    by_module: dict[str, list[Patch]] = {}
    for patch in patches:
        by_library.setdefault(patch.library, []).append(patch)
        by_module.setdefault(patch.module, []).append(patch)
    for name, group in by_library.items():
        _on_import(name, functools.partial(_refuse_missing_modules, group))
    for name, group in by_module.items():
        _on_import(name, functools.partial(_patch_module, group))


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

    # CPython keeps frames in 16 KiB chunks, and maps and unmaps one at each call across an edge.
    # Our frame can move a library's busy loop onto an edge. One this large gets a roomy chunk.
    exec_module.__code__ = exec_module.__code__.replace(co_stacksize=2**14)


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
                with best_effort(f"a hook in {name}"):
                    hook(module)


_watcher = _ImportWatcher()


def _on_import(module_name: str, hook: Hook) -> None:
    """Call `hook(module)` once the module has been imported, which may be now."""
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.hooks.setdefault(module_name, []).append(hook)
    if module_name in sys.modules:
        _watcher.run_hooks(module_name, sys.modules[module_name])
