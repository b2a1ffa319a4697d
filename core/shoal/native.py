"""The compiled module, or an error that says how to get it."""

from shoal.errors import InstallationError

REBUILD = "pip install --force-reinstall --no-cache-dir --no-deps PATH_OR_URL_OF_SHOAL"

try:
    import shoal._native as native
except ImportError as error:
    raise InstallationError(
        f"Shoal's native library does not load ({error}). Rebuild it: {REBUILD}"
    ) from None

__all__ = ["REBUILD", "native"]
