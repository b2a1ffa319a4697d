"""Fetches data files into a cache."""

from pathlib import Path

from shoal.data.cache import CACHE, cache_folder
from shoal.errors import DataError


def download(url: str, sha256: str, folder: str) -> Path:
    """The file at `url`, kept in a folder of the cache. Only a file with this checksum is kept."""
    import pooch
    import requests

    pooch.get_logger().setLevel("WARNING")
    target = cache_folder() / folder / url.rpartition("/")[2]
    try:
        pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent, progressbar=True)
    except requests.RequestException as error:
        status = (
            type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        )
        raise DataError(f"Cannot download {url} ({status}).") from error
    except OSError as error:
        raise DataError(
            f"Cannot write {target} ({error}): set {CACHE} to another folder."
        ) from error
    except ValueError as error:
        raise DataError(
            f"What came from {url} has the wrong checksum, and was discarded."
        ) from error
    return target
