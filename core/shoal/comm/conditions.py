"""The settings of an emulated network, checked. docs/networks.md gives their meanings."""

import math
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from shoal.comm.topology import Cluster
from shoal.errors import ConfigError, suggest

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?"
_TIMES = {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6}
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_LONGEST = 86400  # seconds


def seconds(text: str) -> float:
    match = re.fullmatch(rf"{_NUMBER}({'|'.join(_TIMES)})", "0s" if text == "0" else text)
    if not match or (value := float(match[1]) * _TIMES[match[2]]) > _LONGEST:
        raise ValueError("Give a time of up to a day with its unit, such as 50us, 20ms or 1.5s")
    return value


def bytes_per_second(text: str | None) -> float:
    if text is None:
        return math.inf
    match = re.fullmatch(rf"{_NUMBER}((?i:[kmgt]?))(bits?(?:/s)?|bps|b/s|B/s)", text)
    bits = match and float(match[1]) * _PREFIXES[match[2].lower()] * (8 if match[3] == "B/s" else 1)
    if not bits or bits < 1:
        raise ValueError("Give a positive rate with its unit, such as 100Mbit, 10Gbit or 50MB/s")
    return bits / 8


def _read_by(parse: Any) -> AfterValidator:
    """Values stay as they were typed, for the run's records."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


_Time = Annotated[str, _read_by(seconds)]
_Rate = Annotated[str, _read_by(bytes_per_second)]
_Numbers = Annotated[
    list[NonNegativeInt], BeforeValidator(lambda given: [given] if type(given) is int else given)
]


class _Section(
    pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True
):
    pass


class Link(_Section):
    """What differs between two hosts, or on all the links of one."""

    hosts: Annotated[_Numbers, Field(min_length=1, max_length=2)]
    latency: _Time | None = None
    bandwidth: _Rate | None = None
    jitter: _Time | None = None
    after_step: NonNegativeInt = 0
    until_step: PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError(f"A link joins two different hosts, not {self.hosts}")
        if self.until_step is not None and self.until_step <= self.after_step:
            raise ValueError("A link's until_step must be greater than its after_step")
        return self

    def holds(self, updates: int) -> bool:
        return self.after_step <= updates < (self.until_step or math.inf)


class Slow(_Section):
    workers: _Numbers | Literal["random"] = "random"
    factor: Annotated[float, Field(ge=1, le=1000)] = 1
    delay: _Time = "0ms"
    period: _Time = "1s"
    probability: Annotated[float, Field(ge=0, le=1)] = 1

    @pydantic.field_validator("workers", mode="before")
    @classmethod
    def _knows_the_word(cls, workers: Any) -> Any:
        if isinstance(workers, str) and workers != "random":
            raise ValueError("Give a rank, a list of ranks, or random")
        return workers

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if seconds(self.period) < 1e-3:
            raise ValueError(f"network.slow.period is at least 1ms, not {self.period}")
        if self.workers != "random" and self.workers and not self.effects:
            raise ValueError("Say how slow those workers are: set network.slow.factor or delay")
        return self

    @property
    def effects(self) -> list[str]:
        factor, delay = f"{self.factor:g}x slower", f"{self.delay} late"
        return [factor] * (self.factor > 1) + [delay] * (seconds(self.delay) > 0)

    def __str__(self) -> str:
        if not (self.effects and self.workers and self.probability):
            return ""
        who = f"a random worker each {self.period}"
        if self.workers != "random":
            who = f"worker{'s' * (len(self.workers) > 1)} {', '.join(map(str, self.workers))}"
        often = f" {self.probability * 100:g}% of the time" * (self.probability < 1)
        return f"{who} {' and '.join(self.effects)}{often}"


class Conditions(_Section):
    latency: _Time = "0ms"
    bandwidth: _Rate | None = None
    jitter: _Time = "0ms"
    hosts: list[NonNegativeInt] | PositiveInt | None = None
    links: list[Link] = []
    slow: Slow = Slow()

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        links: list[Conditions | Link] = [self, *self.links]
        for link in links:
            latency, jitter = link.latency or self.latency, link.jitter
            if jitter and seconds(jitter) > seconds(latency):
                raise ValueError(f"A jitter of {jitter} is more than the latency, {latency}")
        return self

    @property
    def has_hosts(self) -> bool:
        return bool(self.hosts is not None or self.links or self.bandwidth or seconds(self.latency))

    def placement(self, size: int) -> tuple[int, ...]:
        """Each rank's virtual host. Raises if the settings do not suit this many workers."""
        hosts = self.hosts if self.hosts is not None else size if self.has_hosts else 1
        if isinstance(hosts, int):
            if hosts > size:
                raise ConfigError(f"network.hosts={hosts} is more than the {size} workers.")
            hosts = [rank * hosts // size for rank in range(size)]
        if len(hosts) != size or set(hosts) != set(range(count := len(set(hosts)))):
            raise ConfigError(
                f"network.hosts={hosts} must give the host of each of the {size} workers, with the "
                "hosts numbered from 0. Or give the number of hosts."
            )
        for link in self.links:
            if max(link.hosts) >= count:
                raise ConfigError(
                    f"A link names host {max(link.hosts)}, but the hosts are 0 to {count - 1}."
                )
        if self.slow.workers != "random" and max(self.slow.workers, default=0) >= size:
            raise ConfigError(
                f"network.slow.workers={self.slow.workers} must be ranks from 0 to {size - 1}."
            )
        return tuple(hosts)

    def check_job(self, real: Cluster) -> None:
        """Raises unless this can be emulated for workers on these hosts."""
        self.placement(real.size)
        if (hosts := len(real.members)) > 1 and self.describe(real.size):
            raise ConfigError(
                f"A network is emulated on one host, and this job has {hosts}. Run it on one "
                "host, with network.hosts for virtual ones, or leave the network out."
            )

    def describe(self, size: int) -> str:
        """Empty if nothing is emulated."""
        parts = []
        if self.has_hosts:
            hosts, links = len(set(self.placement(size))), len(self.links)
            jitter = f" +/- {self.jitter}" * (seconds(self.jitter) > 0)
            parts += [
                f"{hosts} host{'s' * (hosts > 1)}",
                f"latency {self.latency}{jitter}",
                f"bandwidth {self.bandwidth or 'unlimited'}",
                f"{links} link{'s' * (links > 1)} changed" * (links > 0),
            ]
        return ", ".join(filter(None, [*parts, str(self.slow)]))


def check(settings: Mapping[str, Any]) -> Conditions:
    try:
        return Conditions.model_validate(settings)
    except pydantic.ValidationError as errors:
        raise explain(errors.errors()[0]) from None


def explain(error: Any) -> ConfigError:
    """One of pydantic's errors, located from the network's section down."""
    known = [*Conditions.model_fields, *Link.model_fields, *Slow.model_fields]
    unknown = error["type"] == "extra_forbidden"
    # The alternatives of a union are part of a location too.
    place = [str(part) for part in error["loc"] if unknown or part in known or type(part) is int]
    key = ".".join(["network", *place])
    if unknown:
        sections = {"links": Link.model_fields, "slow": Slow.model_fields}
        fields = sections.get(place[0], Conditions.model_fields)
        return ConfigError(f"There is no setting {key}. {suggest(place[-1], fields)}")
    if error["type"] == "missing":
        return ConfigError(f"The setting {key} needs a value.")
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] == "value_error" and isinstance(error["input"], Mapping):
        return ConfigError(f"{reason}.")
    return ConfigError(f"{key}={error['input']} is not valid. {reason}.")


def load(name: str | Path) -> dict[str, Any]:
    """The settings of a network in conf/network, or in a YAML file."""
    folder = resources.files("shoal.conf") / "network"
    built_in = {file.name.removesuffix(".yaml"): file for file in folder.iterdir()}
    try:
        settings = yaml.safe_load(built_in.get(str(name), Path(name).expanduser()).read_bytes())
    except OSError as error:
        raise ConfigError(
            f"There is no network {name} ({error.strerror}). Give {', '.join(sorted(built_in))} or "
            "the path of a YAML file."
        ) from None
    except yaml.YAMLError as error:
        raise ConfigError(f"Cannot read the network {name}: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"The network {name} must hold settings, such as 'latency: 20ms'.")
    return settings


def parse(arguments: Sequence[str]) -> Conditions:
    """From names, files and KEY=VALUE, of which later ones override earlier ones."""
    merged: Any = OmegaConf.create()
    for text in arguments:
        try:
            setting = [text.removeprefix("network.")] if re.match(r"[\w.]+=", text) else None
            merged.merge_with(OmegaConf.from_dotlist(setting) if setting else load(text))
        except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
            raise ConfigError(f"Cannot read --network {text}: {error}") from None
    settings: Any = OmegaConf.to_container(merged)
    return check(settings)
