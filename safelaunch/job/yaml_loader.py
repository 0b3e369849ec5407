"""YAML, within limits. Imported on demand, since PyYAML would cost every launch 25 ms."""

from typing import Any

import yaml

from safelaunch.errors import UsageError
from safelaunch.job.documents import MAX_ALIASES, MAX_DEPTH, MAX_YAML_VALUES, LimitError


class _LimitedLoader(yaml.SafeLoader):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text)
        self._name = name
        self._depth = self._aliases = self._values = 0
        self._values_by_node: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        where = f"{self._name}, line {event.start_mark.line + 1}"
        values_before = self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise LimitError(f"{where}: nested deeper than our limit of {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._aliases += 1
            if id(node) not in self._values_by_node:
                raise LimitError(f"{where}: the alias *{event.anchor} contains itself")
            self._values += self._values_by_node[id(node)]
        else:
            self._values += 1
            self._values_by_node[id(node)] = self._values - values_before
        if self._aliases > MAX_ALIASES:
            raise LimitError(f"{where}: more than our limit of {MAX_ALIASES} aliases")
        if self._values > MAX_YAML_VALUES:
            raise LimitError(f"{where}: expands past our limit of {MAX_YAML_VALUES:,} values")
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):  # as for 2024-13-45
            kind = node.tag.rpartition(":")[2]
            where = f"{self._name}, line {node.start_mark.line + 1}"
            raise UsageError(f"{where}: {node.value!r:.60} is not a valid {kind}") from None


class _TextLoader(_LimitedLoader):
    """Leaves `007`, `1.10` and `on` as they were typed."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_typed = tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp")
        return self.DEFAULT_SCALAR_TAG if is_typed else tag


def load(text: str, name: str, as_text: bool = False) -> object:
    try:
        return (_TextLoader if as_text else _LimitedLoader)(text, name).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(f"{name}, line {mark.line + 1 if mark else 1}: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{name}, line {line}: control character {error.character:#04x}") from None
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF"
        raise UsageError(f"{name}: {error}") from None
