"""Runs Hydra with the plugins as config groups, and turns its errors into plain messages."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from shoal import plugins
from shoal.errors import ConfigError, ShoalError, suggest
from shoal.launch import hosts
from shoal.train import config
from shoal.train.sweep import Sweep
from shoal.train.tracking import awaiting_trackers

_FULL_ERRORS = "HYDRA_FULL_ERROR"  # without it Hydra prints an exception and exits
_FLAGS = {"-n": "workers", "-np": "workers", "-H": "hosts", "--max-workers": "max_workers"}


def for_each_job(arguments: Sequence[str], run: Callable[[dict[str, Any], Path], None]) -> None:
    """Call `run` with the resolved settings and the folder of each job on this command line.

    A job that fails does not stop the others of a sweep, which then fails at its end.
    """
    sweep = Sweep()

    @hydra.main(config_path="pkg://shoal.conf", config_name="config", version_base="1.3")
    def task(composed: DictConfig) -> None:
        folder = Path(HydraConfig.get().runtime.output_dir)
        settings = _plain(composed)
        try:
            sweep.start_job(composed)
            settings = _plain(composed, resolve=True, throw_on_missing=True)
            run(settings, folder)
        except (ShoalError, OmegaConfBaseException) as error:
            failure = error if isinstance(error, ShoalError) else _explain(error)
            sweep.fail_job(settings, folder, failure)
        finally:
            if folder.is_dir() and not any(folder.iterdir()):  # the job was refused
                folder.rmdir()

    _register_plugins()
    _register_combinations(arguments)
    OmegaConf.register_new_resolver("default_workers", _default_workers, replace=True)
    saved_arguments, sys.argv = sys.argv, ["shoal train", *map(_as_override, arguments)]
    os.environ[_FULL_ERRORS] = "1"
    try:
        with awaiting_trackers():
            task()
    except (HydraException, OmegaConfBaseException) as error:
        raise _explain(error) from None
    except OSError as error:
        if error.filename is None:
            raise
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}.") from None
    finally:
        sys.argv = saved_arguments
        del os.environ[_FULL_ERRORS]
    sweep.finish()


def _as_override(argument: str) -> str:
    """Hydra cannot read the ~ of `key.path=~/data`, and takes `hosts=a,b` for a sweep."""
    key, _, value = argument.partition("=")
    setting = _FLAGS.get(key, key.removeprefix("--"))
    if setting != key and setting.partition(".")[0] in config.Config.model_fields:
        raise ConfigError(f"Settings take no dashes: write {setting}={value or 'VALUE'}.")
    if key == "policy":
        return config.join_policies(argument)
    if key == "hosts" and value != "null" and not value.startswith(("'", '"', "[", "$")):
        return f"{key}='{value}'"
    if value.startswith("~/"):
        paths = (Path(path).expanduser() for path in re.split(",(?=~/)", value))
        return f"{key}={','.join(quoted(str(path)) for path in paths)}"
    return argument


def quoted(text: str) -> str:
    """As a value in one of Hydra's arguments."""
    return QuotedString(text, Quote.single).with_quotes()


def _register_plugins() -> None:
    store = ConfigStore.instance()
    for kind in plugins.KINDS:
        for name in plugins.names(kind):
            try:
                options = plugins.describe(plugins.find(kind, name)).options
                store.store(name, {"name": name, **options}, group=kind, provider="shoal")
            except (ShoalError, OmegaConfBaseException):  # it fails only the job that chooses it
                store.store(name, {"name": name}, group=kind, provider="shoal")


def _register_combinations(arguments: Sequence[str]) -> None:
    """Each `policy=a+b` on the command line, with a section of options for each name."""
    for argument in map(_as_override, arguments):
        key, _, value = argument.partition("=")
        for joined in config.WORD.findall(value) if key == "policy" else ():
            if config.JOIN in joined:
                sections = {
                    name: plugins.describe(plugins.find("policy", name)).options
                    for name in joined.split(config.JOIN)
                }
                ConfigStore.instance().store(
                    joined, {"name": joined, **sections}, group="policy", provider="shoal"
                )


def _default_workers(names: Any, hostfile: Any) -> int:
    try:
        return hosts.default_workers(hosts.listed(names, hostfile))
    except ConfigError:  # the job reads them again, and says what is wrong
        return hosts.DEFAULT_WORKERS


def _plain(node: Any, **options: bool) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node, **options))  # type: ignore[arg-type]


def _explain(error: Exception) -> ShoalError:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if group in plugins.KINDS:
            return plugins.unknown(group, name, error.options)
        return ConfigError(f"There is no {group} named '{name}'. {suggest(name, error.options)}")
    if isinstance(error, OverrideParseException):
        return ConfigError(
            f"Cannot read the argument {error.override}. Write KEY=VALUE, and quote a value that "
            "has special characters: \"KEY='VALUE'\"."
        )
    if swept := re.match(r"Ambiguous value for argument '(.+)'", str(error)):
        return ConfigError(
            f"{swept[1]} is several jobs: add -m. Write a list as KEY=[A,B], and text with a comma "
            "as \"KEY='A,B'\"."
        )
    if isinstance(error, MissingMandatoryValue):
        return ConfigError(f"{error.full_key} is required: add {error.full_key}=VALUE.")
    cause = error.__cause__
    rejected = re.match(r"Could not override '(.+)'", str(error))
    if rejected and isinstance(cause, ConfigAttributeError | ConfigKeyError):
        settings = _plain(cause.parent_node._get_root())
        if not rejected[1].startswith("hydra."):
            del settings["hydra"]
        return config.unknown_key(rejected[1], settings)
    if isinstance(error, OmegaConfBaseException):
        return ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}")
    return ConfigError(" ".join(str(error).split()))
