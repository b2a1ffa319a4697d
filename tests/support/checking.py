"""Runs the conformance suite on a pool of workers, or else in this process."""

import os
import sys
from unittest import mock

from shoal.check import Subject, verdicts


def _collect(subject, only, folder, site):
    with (
        mock.patch.dict(os.environ, {"SHOAL_PLUGIN_PATH": str(folder)} if folder else {}),
        mock.patch.object(sys, "path", [*sys.path, str(site)] if site else sys.path),
    ):
        return {verdict.property: verdict for verdict in verdicts(subject, only)}


def check(pool, kind, name, options=None, only=None, folder=None, site=None):
    """`folder` goes on SHOAL_PLUGIN_PATH, and `site` on the import path."""
    arguments = Subject(kind, name, options or {}), only, folder, site
    first, *others = pool.run(_collect, *arguments) if pool else [_collect(*arguments)]
    assert all(other == first for other in others)
    return first


def assert_passes(*arguments, **options):
    found = check(*arguments, **options)
    statuses = {verdict.status for verdict in found.values()}
    assert "ok" in statuses and statuses <= {"ok", "n/a"}, "\n".join(map(str, found.values()))
    return found
