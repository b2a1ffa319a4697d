from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling is slow, and the conformance suite already runs every algorithm under XLA."""
    for item in items:
        if item.path.parent == Path(__file__).parent and "xla" in item.name.partition("[")[2]:
            item.add_marker(pytest.mark.wide)
