"""The launcher's side of `resume=FOLDER`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from shoal import environment, plugins
from shoal.errors import CheckpointError, ConfigError
from shoal.train.composing import quoted
from shoal.train.config import Config, join_policies
from shoal.train.continuity import check_same_run
from shoal.train.folder import RunFolder

_STORED = "stored_run"
# Either of a pair stands in for the other, so the one that is given replaces both stored ones.
_ALTERNATIVES = [("epochs", "steps"), ("batch_size", "global_batch_size")]


def expand(arguments: Sequence[str]) -> list[str]:
    """Hydra's arguments, such that a resumed run's settings and folder are the defaults."""
    given = {_key(argument): join_policies(argument).partition("=")[2] for argument in arguments}
    if given.get("resume", "null") == "null":
        return list(arguments)
    for refused in ("-m", "--multirun", "experiment", "hydra.run.dir"):
        if refused in given:
            raise ConfigError(
                f"resume= continues one run, in its folder and with its settings: "
                f"leave out {refused}."
            )
    folder = RunFolder(_path(given["resume"]))
    stored = folder.read_settings()
    if "checkpoint" not in stored:
        raise CheckpointError(f"{folder.path} cannot be resumed: it is from before checkpoints.")
    for pair in _ALTERNATIVES:
        if any(f"train.{key}" in given for key in pair):
            stored["train"] |= dict.fromkeys(pair)
    if environment.is_foreign_rank() or given.keys() & {"hosts", "hostfile"}:  # placed anew
        for key in ("hosts", "hostfile", *([] if stored.get("max_workers") else ["workers"])):
            stored.pop(key, None)
    choices = [] if "inner" in given else ["~inner"]
    for group in (key for key, section in list(stored.items()) if isinstance(section, Mapping)):
        if group not in given and group in plugins.KINDS:
            if not (name := stored[group].get("name")):
                raise ConfigError(f"{folder.config} is damaged: it lacks {group}.name.")
            choices.append(f"{group}={name}")
        elif group in given and given[group].lower() != str(stored[group].get("name")).lower():
            del stored[group]
    ConfigStore.instance().store("run", _literal(stored), group=_STORED, package="_global_")
    place = quoted(_literal(str(folder.path)))
    ours = [*choices, f"+{_STORED}=run", f"resume={place}", f"hydra.run.dir={place}"]
    at = max(i for i, argument in enumerate(arguments) if _key(argument) == "resume")
    return [*arguments[:at], *ours, *arguments[at + 1 :]]  # Hydra's overrides must be together


@contextmanager
def claimed(folder: RunFolder, config: Config) -> Iterator[None]:
    """Create a new run's folder, or check a resumed one's, and keep other processes out of it."""
    if config.resume is None:
        folder.create(config.model_dump())
    with folder.locked():
        if config.resume is not None:
            _check(folder, config)
        yield


def _check(folder: RunFolder, config: Config) -> None:
    from shoal.checkpoint.archive import Archive  # ml_dtypes is slow to import

    stored = folder.read_settings()
    check_same_run(stored, config, f"The run in {folder.path}")
    enabled, finished = stored["checkpoint"]["enabled"], folder.summary.exists()
    if folder.checkpoint.exists() and (enabled or not finished):  # else it is older than the end
        with Archive(folder.checkpoint) as archive:  # before anything marks the run as failed
            archive.verify()
    elif finished or not enabled:
        raise CheckpointError(f"{folder.path} cannot be resumed: it has no checkpoint of its end.")


def _key(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+~")


def _path(text: str) -> Path:
    """A folder, as typed or in Hydra's quotes. Its checkpoint stands for it too."""
    if text.startswith(("'", '"')):
        text = str(OverridesParser.create().parse_override(f"resume={text}").value())
    if not text:
        raise ConfigError("resume= needs a run folder, such as resume=outputs/DATE/TIME.")
    path = Path(text).expanduser().absolute()
    return path.parent if path == RunFolder(path.parent).checkpoint else path


def _literal(value: Any) -> Any:
    """Resolved text, which must not be taken for an interpolation again."""
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value
