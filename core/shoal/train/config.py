"""The job's settings, checked. Their defaults and meanings are in conf/config.yaml."""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from shoal import plugins
from shoal.comm import conditions
from shoal.errors import ConfigError, suggest

DEFAULT_EPOCHS = 10
DEFAULT_BATCH_SIZE = 32
JOIN = "+"  # between the names of several policies
WORD = re.compile(r"[^\s,'\"]+")  # in a list or a sweep on the command line
_SYNONYMS = {"lr": "learning_rate", "np": "workers"}


class _Section(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    pass


class Choice(pydantic.BaseModel, extra="allow"):
    """A name, and the arguments for its constructor."""

    name: str

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Policies(Choice):
    """One policy and its options, or several whose names are joined by +, each with a section."""

    @property
    def choices(self) -> list[Choice]:
        names = self.name.split(JOIN)
        if len(names) == 1:
            return [] if self.name == "none" else [self]
        return [Choice(name=name, **self.options.get(name, {})) for name in names]

    @pydantic.model_validator(mode="after")
    def _has_sections(self) -> Self:
        names = self.name.split(JOIN)
        if len(set(names)) < len(names):
            raise ValueError(f"policy={self.name} names a policy twice")
        if self.name == "none" and self.options:
            raise ValueError(
                f"policy.{min(self.options)} needs a policy: choose one by policy=NAME"
            )
        for key, section in self.options.items() if len(names) > 1 else ():
            if key not in names or not isinstance(section, dict) or "name" in section:
                raise ValueError(
                    f"policy={self.name} has no setting policy.{key}. With several policies, an "
                    f"option is policy.NAME.OPTION"
                )
        return self


class Inner(Choice):
    learning_rate: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


class Train(_Section):
    epochs: PositiveInt | None
    steps: PositiveInt | None
    batch_size: PositiveInt | None
    global_batch_size: PositiveInt | None
    accumulate: PositiveInt
    jit_compile: bool
    precision: Literal["float32", "float16", "bfloat16"] = "float32"
    log_every: PositiveInt
    evaluate_every: PositiveInt | None
    predict: NonNegativeInt

    @pydantic.model_validator(mode="after")
    def _fill_in(self) -> Self:
        if self.batch_size and self.global_batch_size:
            raise ValueError("Set train.batch_size or train.global_batch_size, not both")
        if not self.global_batch_size:
            self.batch_size = self.batch_size or DEFAULT_BATCH_SIZE
        if not self.steps:
            self.epochs = self.epochs or DEFAULT_EPOCHS
        return self


class Schedule(_Section):
    scale: Literal["none", "linear", "sqrt"] = "none"
    base_batch_size: PositiveInt | None = None
    warmup: NonNegativeInt = 0
    decay: Literal["none", "cosine", "linear", "step"] = "none"
    steps: PositiveInt | None = None
    final: Annotated[float, pydantic.Field(ge=0, le=1)] = 0
    milestones: list[PositiveInt] = []
    factor: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.1

    @pydantic.model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.decay == "step") != bool(self.milestones):
            raise ValueError("Set schedule.decay=step and schedule.milestones=[A,B,...] together")
        if (self.steps or self.final) and self.decay not in ("cosine", "linear"):
            raise ValueError(
                "schedule.steps and schedule.final count only with schedule.decay=cosine or linear"
            )
        if self.base_batch_size and self.scale == "none":
            raise ValueError("schedule.base_batch_size counts only with schedule.scale")
        if self.steps and self.steps <= self.warmup:
            raise ValueError(
                f"schedule.steps={self.steps} includes schedule.warmup={self.warmup}: raise it"
            )
        return self


class Mesh(_Section):
    model: PositiveInt = 1


class Checkpoint(_Section):
    enabled: bool = True
    every: PositiveInt | None = None
    minutes: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = 10
    grace: Annotated[float, pydantic.Field(gt=0, le=86400)] = 60


class Sharding(_Section):
    alpha: Annotated[float, pydantic.Field(ge=1e-6, le=1e6)] | None = None
    size_ratio: Annotated[float, pydantic.Field(ge=1, le=1e6)] = 1
    shards: PositiveInt | None = None


class Measure(_Section):
    gradients_every: PositiveInt | None
    extra_mean: bool
    timeline: bool


class Wandb(_Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    name: str | None
    group: str | None
    tags: list[str]
    timeout: Annotated[float, pydantic.Field(gt=0, le=86400)]


class Config(_Section):
    optimizer: Choice
    topology: Choice
    dataset: Choice
    model: Choice
    inner: Inner
    policy: Policies = Policies(name="none")
    schedule: Schedule = Schedule()
    workers: PositiveInt
    max_workers: PositiveInt | None = None
    mesh: Mesh = Mesh()
    hosts: str | list[str] | None = None
    hostfile: str | None = None
    interface: str | None = None
    restarts: NonNegativeInt = 0
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**31)]
    timeout: PositiveFloat
    resume: str | None = None
    train: Train
    checkpoint: Checkpoint = Checkpoint()
    sharding: Sharding = Sharding()
    network: conditions.Conditions = conditions.Conditions()
    measure: Measure
    wandb: Wandb
    tensorboard: bool

    @pydantic.field_validator("tensorboard")
    @classmethod
    def _is_installed(cls, wanted: bool) -> bool:
        if wanted and not importlib.util.find_spec("tensorboard"):
            raise ValueError("tensorboard=true needs TensorBoard: pip install 'shoal[tensorboard]'")
        return wanted

    @pydantic.model_validator(mode="after")
    def _fix_the_base_of_scaling(self) -> Self:
        """It is stored, so that a run resumed with another train.batch_size keeps it."""
        if self.schedule.scale == "none" or self.schedule.base_batch_size:
            return self
        if not self.train.batch_size:
            raise ValueError(
                "With train.global_batch_size, more workers do not make a larger batch. Set "
                "schedule.base_batch_size to the batch that inner.learning_rate was chosen for"
            )
        self.schedule.base_batch_size = self.train.batch_size * self.train.accumulate
        return self

    @pydantic.model_validator(mode="after")
    def _fills_the_mesh(self) -> Self:
        if self.workers % self.mesh.model:
            raise ValueError(
                f"mesh.model={self.mesh.model} workers hold one copy of the model, so "
                f"workers={self.workers} must be a multiple of it"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _can_resize(self) -> Self:
        if self.processes < self.workers:
            raise ValueError(
                f"max_workers={self.max_workers} is below workers={self.workers}: raise it, or "
                "lower workers"
            )
        if self.processes > self.workers and self.mesh.model > 1:
            raise ValueError(
                f"mesh.model={self.mesh.model} cannot resize: leave out max_workers, and resume "
                "the run on other workers"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _count_shards(self) -> Self:
        if self.sharding.alpha is not None or self.sharding.size_ratio > 1:
            self.sharding.shards = self.sharding.shards or self.replicas
        return self

    @property
    def processes(self) -> int:
        """The workers and the spares."""
        return self.max_workers or self.workers

    @property
    def replicas(self) -> int:
        """The copies of the model, each of which trains on its own examples."""
        return self.workers // self.mesh.model

    @property
    def global_batch_size(self) -> int:
        return self.train.global_batch_size or self.replicas * (self.train.batch_size or 0)

    def choices(self, kind: str) -> list[Choice]:
        return self.policy.choices if kind == "policy" else [getattr(self, kind)]

    def create(self, kind: str) -> Any:
        choice: Choice = getattr(self, kind)
        return plugins.create(kind, choice.name, **choice.options)


def check(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    key = ".".join(map(str, error["loc"]))
    if error["loc"][:1] == ("network",):
        raise conditions.explain({**error, "loc": error["loc"][1:]})
    if error["type"] == "extra_forbidden":
        raise unknown_key(key, settings)
    if error["type"] == "value_error":
        raise ConfigError(f"{error['ctx']['error']}.")
    if error["type"] == "missing":
        raise ConfigError(f"The setting {key} needs a value.")
    raise ConfigError(f"{key}={error['input']} is not valid. {error['msg']}.")


def join_policies(argument: str) -> str:
    """`policy=[a,b]`, which is Hydra's way to choose several of a group, as `policy=a+b`."""
    if not argument.startswith("policy="):
        return argument
    return re.sub(r"\[(.+?)]", lambda names: JOIN.join(WORD.findall(names[1])), argument)


def unknown_key(key: str, settings: Mapping[str, Any]) -> ConfigError:
    known = {*flatten(settings), *plugins.KINDS, "inner", "experiment"} - {key}
    known -= {f"{group}.name" for group in (*plugins.KINDS, "inner")}
    section, _, last = key.rpartition(".")
    last = _SYNONYMS.get(last, last)
    # The same word in another section comes first, then the keys beside it.
    candidates = {name for name in known if name.rpartition(".")[2] == last}
    is_plugin = section in plugins.KINDS and JOIN not in settings[section]["name"]
    others = plugins.having_option(section, last) if is_plugin else []
    if candidates and not others and not (is_plugin and section == "policy"):
        return ConfigError(
            f"There is no setting {key}. Did you mean {' or '.join(sorted(candidates))}?"
        )
    if section in settings:
        known = {name for name in known if name.startswith(f"{section}.")}
    if is_plugin:
        # A name clash or a broken file is the real reason why a plugin has no options.
        plugins.describe(plugins.find(section, settings[section]["name"]))
        options = [name.partition(".")[2] for name in known]
        plugin = f"{section} {settings[section]['name']}"
        hint = suggest(last, options)
        if others:
            hint = f"It is an option of {' and '.join(f'{section}={name}' for name in others)}."
        return ConfigError(f"{plugin} has no option '{last}'. {hint}")
    return ConfigError(f"There is no setting {key}. {suggest(key, known)}")


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings under dotted keys, as the command line names them."""

    def walk(prefix: str, section: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if isinstance(value, Mapping):
                yield from walk(f"{prefix}{key}.", value)
            else:
                yield f"{prefix}{key}", value

    return dict(walk("", settings))
