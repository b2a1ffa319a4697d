"""Reads a plugin's summary and options from its source, because running it may load TensorFlow."""

import ast
import contextlib
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.errors import PluginError
from shoal.plugins.catalog import Plugin, find, names
from shoal.plugins.modules import locate

REQUIRED = "???"  # the default of an option that has none, as Hydra spells it
_parse = functools.lru_cache(ast.parse)  # most plugins lead to the same base classes


@dataclass(frozen=True)
class Description:
    class_name: str
    summary: str
    options: dict[str, Any]


def describe(plugin: Plugin) -> Description:
    try:
        offered = _File(plugin.path)
        name = plugin.class_name or offered.last_public_class()
        if (found := offered.find_class(name)) is None:
            raise PluginError(f"{plugin.path} defines no class {name}")
        file, definition = found
        options = file.options(definition) or {}
    except RecursionError:
        raise PluginError(f"{plugin.path}: its imports or base classes form a circle") from None
    docstring = ast.get_docstring(definition) or ast.get_docstring(file.tree) or ""
    if "name" in options:
        raise PluginError(f"{file.path}: `name` is the plugin's own name. Rename that option.")
    return Description(name, docstring.partition("\n")[0], options)


def having_option(kind: str, option: str) -> list[str]:
    found = []
    for name in names(kind):
        with contextlib.suppress(PluginError):
            found += [name] * (option in describe(find(kind, name)).options)
    return found


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.tree = _parse(path.read_bytes(), str(path))
        except SyntaxError as error:
            raise PluginError(f"{path}, line {error.lineno or 1}: {error.msg}") from None
        except ValueError as error:  # null bytes
            raise PluginError(f"{path}: {error}. Save it as UTF-8.") from None
        except OSError as error:
            raise PluginError(f"cannot read {path}: {error.strerror}") from None
        self.classes = {n.name: n for n in self.tree.body if isinstance(n, ast.ClassDef)}

    def last_public_class(self) -> str:
        if public := [name for name in self.classes if not name.startswith("_")]:
            return public[-1]
        raise PluginError(
            f"{self.path} defines no class. If it is a helper, start its name with an underscore."
        )

    def find_class(self, name: str) -> "tuple[_File, ast.ClassDef] | None":
        """The class that `name`, which may be dotted, means here: defined or imported."""
        if name in self.classes:
            return self, self.classes[name]
        return self._imported(name)

    def options(self, definition: ast.ClassDef) -> dict[str, Any] | None:
        """None for a class without a constructor."""
        for node in definition.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return self._arguments(node.args)
        inherited = self._inherited(definition)
        if not any("dataclass" in ast.unparse(d) for d in definition.decorator_list):
            return inherited
        return (inherited or {}) | {
            ast.unparse(node.target): self._default(node.value)
            for node in definition.body
            if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
        }

    def _arguments(self, arguments: ast.arguments) -> dict[str, Any]:
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
        pairs = zip(
            positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
        )
        return {argument.arg: self._default(default) for argument, default in list(pairs)[1:]}

    def _inherited(self, definition: ast.ClassDef) -> dict[str, Any] | None:
        for base in map(ast.unparse, definition.bases):
            found = self._imported(base) if base == definition.name else self.find_class(base)
            if found and (options := found[0].options(found[1])) is not None:
                return options
        return None

    def _imported(self, name: str) -> "tuple[_File, ast.ClassDef] | None":
        head, *rest = name.split(".")
        for node in self.tree.body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, origin = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                if head == (alias.asname or alias.name.partition(".")[0]):
                    bound = alias.name if alias.asname else head
                    *module, last = ".".join(filter(None, [origin, bound, *rest])).split(".")
                    path = self._module(module, level)
                    return _File(path).find_class(last) if path else None
        return None

    def _module(self, parts: list[str], level: int) -> Path | None:
        if level == 0 and parts and (installed := locate(".".join(parts))):
            return installed
        stem = self.path.parents[max(level - 1, 0)].joinpath(*parts)
        return next(filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")]), None)

    def _default(self, node: ast.expr | None) -> Any:
        if node is None:
            return REQUIRED
        try:
            value = ast.literal_eval(node)
            json.dumps(value)  # a config holds no sets, bytes or complex numbers
            return value
        except (TypeError, ValueError):
            raise PluginError(
                f"{self.path}, line {node.lineno}: the default {ast.unparse(node)} is not a "
                "literal number, string, list or dict. Write out its value, or use None and "
                "compute it in the constructor."
            ) from None
