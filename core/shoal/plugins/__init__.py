"""Finds plugins by name and builds them from their options."""

from shoal.plugins.catalog import KINDS, Plugin, find, names, pin_plugin_path, unknown
from shoal.plugins.loading import check_option_names, create, resolve
from shoal.plugins.source import REQUIRED, describe, having_option

__all__ = [
    "KINDS",
    "REQUIRED",
    "Plugin",
    "check_option_names",
    "create",
    "describe",
    "find",
    "having_option",
    "names",
    "pin_plugin_path",
    "resolve",
    "unknown",
]
