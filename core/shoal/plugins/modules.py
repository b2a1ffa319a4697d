"""Finds a module's file without running anything, and imports a file from a plugin folder."""

import contextlib
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType


def locate(module: str) -> Path | None:
    """Unlike `importlib.util.find_spec`, this does not import the packages above the module."""
    top, *parts = module.split(".")
    spec = importlib.util.find_spec(top)
    for part in parts:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def import_file(file: Path) -> ModuleType:
    """Import ROOT/FOLDER/NAME.py as part of a package of ROOT's own, so relative imports work."""
    root = file.parents[1]
    package = f"_shoal_plugins_{hashlib.sha256(os.fsencode(root)).hexdigest()[:12]}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    name = f"{package}.{file.parent.name}.{file.stem.replace('.', '_dot_')}"
    if name not in sys.modules:
        importlib.invalidate_caches()  # a helper may have been written since the last import
        found = importlib.util.spec_from_file_location(name, file)
        assert found is not None and found.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(found)
        try:
            with _neighbours(file.parent):
                found.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def _neighbours(folder: Path) -> Iterator[None]:
    """Let `import _helper` find a file in `folder`, as it would for a script there.

    The folder comes last, so a plugin called `random` hides nothing. Its modules are forgotten
    afterwards, so another folder's plugins get their own `_helper`.
    """
    if str(folder) in sys.path:
        yield
        return
    before = set(sys.modules)
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            beside = folder / name.partition(".")[0]
            if (beside.is_dir() or beside.with_suffix(".py").exists()) and not _importable(name):
                del sys.modules[name]


def _importable(module: str) -> bool:
    top = module.partition(".")[0]
    return any(finder.find_spec(top, None) for finder in sys.meta_path)
