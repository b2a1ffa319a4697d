"""Reads a plugin's summary and options from its source, because running it may load TensorFlow."""

import ast
import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.errors import PluginError
from shoal.plugins.catalog import Plugin, find, locate, names

REQUIRED = "???"  # the default of an option that has none, as Hydra spells it


@dataclass(frozen=True)
class Description:
    class_name: str
    summary: str
    options: dict[str, Any]


def describe(plugin: Plugin) -> Description:
    file = _File(plugin.path)
    definition = file.find_class(plugin.class_name)
    docstring = ast.get_docstring(definition) or ast.get_docstring(file.tree) or ""
    options = file.options(definition)
    if "name" in options:
        raise PluginError(f"{file.path}: `name` is the plugin's own name. Rename that option.")
    return Description(definition.name, docstring.partition("\n")[0], options)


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
            self.tree = ast.parse(path.read_bytes(), str(path))
        except SyntaxError as error:
            raise PluginError(f"{path}, line {error.lineno}: {error.msg}") from None
        except OSError as error:
            raise PluginError(f"cannot read {path}: {error.strerror}") from None
        self.classes = {n.name: n for n in self.tree.body if isinstance(n, ast.ClassDef)}

    def find_class(self, name: str | None) -> ast.ClassDef:
        public = [found for found in self.classes if not found.startswith("_")]
        name = name or next(reversed(public), None)
        if name is None or name not in self.classes:
            raise PluginError(f"{self.path} defines no {f'class {name}' if name else 'class'}")
        return self.classes[name]

    def options(self, definition: ast.ClassDef) -> dict[str, Any]:
        for node in definition.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return self._arguments(node.args)
        inherited = self._inherited(definition)
        if not any("dataclass" in ast.unparse(d) for d in definition.decorator_list):
            return inherited
        return inherited | {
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

    def _inherited(self, definition: ast.ClassDef) -> dict[str, Any]:
        """The options of a base class that is in this file, or imported with `from`."""
        imported = {
            alias.asname or alias.name: (node, alias.name)
            for node in self.tree.body
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for base in map(ast.unparse, definition.bases):
            if base in self.classes and base != definition.name:
                return self.options(self.classes[base])
            if base in imported:
                node, name = imported[base]
                other = _File(self._origin(node))
                if name in other.classes:
                    return other.options(other.classes[name])
        return {}

    def _origin(self, node: ast.ImportFrom) -> Path:
        if node.level == 0:
            return locate(str(node.module))
        path = self.path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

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
