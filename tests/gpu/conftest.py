import pytest

import shoal
from shoal.native import native


@pytest.fixture(scope="package", autouse=True)
def gpu():
    try:
        native.gpu_names()
    except shoal.CollectiveError as error:
        pytest.skip(f"needs a GPU: {error}")
    pytest.importorskip("torch")
