"""Imports a plugin and calls its constructor with checked options."""

import importlib
import inspect
import traceback
import typing
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from shoal.errors import ConfigError, PluginError, ShoalError, suggest
from shoal.plugins.catalog import KINDS, Plugin, find
from shoal.plugins.modules import import_file
from shoal.plugins.source import REQUIRED, Description, describe


def create(kind: str, name: str, /, **options: Any) -> Any:
    """Build the plugin of this name and kind: optimizer, topology, dataset, model or policy."""
    plugin = find(kind, name)
    description = check_option_names(plugin, options)
    cls = getattr(_import(plugin), description.class_name)
    if not issubclass(cls, _base(kind)):
        raise PluginError(
            f"{plugin.path}: its last public class, {cls.__name__}, is the plugin, and must derive "
            f"from shoal.{KINDS[kind].base}"
        )
    if missing := sorted(cls.__abstractmethods__):
        raise PluginError(f"{plugin.path}: {cls.__name__} must define {' and '.join(missing)}")
    checked = {key: _checked(plugin, cls, key, value) for key, value in options.items()}
    try:
        return cls(**checked)
    except ValueError as error:
        if isinstance(error, ShoalError):
            raise
        raise ConfigError(f"{plugin}: {error}") from error


def check_option_names(plugin: Plugin, options: Mapping[str, Any]) -> Description:
    """The part of the checking that does not run the plugin's file."""
    description = describe(plugin)
    for option in options:
        if option not in description.options:
            hint = suggest(option, description.options)
            raise ConfigError(f"{plugin} has no option '{option}'. {hint}")
    for option, default in description.options.items():
        if default is REQUIRED and option not in options:
            raise ConfigError(f"{plugin} needs a value for its option '{option}'")
    return description


def resolve(kind: str, plugin: Any, options: Mapping[str, Any]) -> Any:
    """`plugin` is a name to build with `options`, or an instance that is already built."""
    if isinstance(plugin, str):
        return create(kind, plugin, **options)
    if not isinstance(plugin, _base(kind)):
        raise ConfigError(f"{plugin!r} is neither a name nor a shoal.{KINDS[kind].base} instance")
    if options:
        raise ConfigError(
            f"pass {', '.join(options)} to the constructor of {type(plugin).__name__}"
        )
    return plugin


def _base(kind: str) -> Any:
    return getattr(importlib.import_module("shoal"), KINDS[kind].base)


def _import(plugin: Plugin) -> ModuleType:
    try:
        return importlib.import_module(plugin.module) if plugin.module else import_file(plugin.path)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(plugin.path)]
        raise PluginError(
            f"{plugin.path}{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error


def _checked(plugin: Plugin, cls: Any, option: str, value: Any) -> Any:
    """`value` as the option's annotated type, or else as a number if its default is one."""
    import pydantic  # slow to import, and most plugins are built without options

    expected = typing.get_type_hints(cls.__init__, include_extras=True).get(option)
    if expected is None:
        default = inspect.signature(cls).parameters[option].default
        guesses: dict[type, Any] = {bool: bool, int: int | float, float: float}
        expected = guesses.get(type(default), Any)
    adapter = pydantic.TypeAdapter(tuple[expected], config={"arbitrary_types_allowed": True})  # type: ignore[valid-type]
    try:
        return adapter.validate_python((value,))[0]
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise ConfigError(f"{plugin}: {option}={value!r} is not valid. {reason}.") from None
