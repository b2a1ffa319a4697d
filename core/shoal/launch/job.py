"""What the launcher and the supervisors tell each other."""

import dataclasses
import json
import math
import signal
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from shoal import environment
from shoal.comm.topology import Cluster
from shoal.errors import ConfigError
from shoal.launch.hosts import Host, fill
from shoal.native import native

DEFAULT_TIMEOUT = environment.DEFAULT_TIMEOUT
GRACE = 3.0  # seconds between asking the workers to stop and killing them
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# After its orders a supervisor gets single bytes: these two, or the number of a signal.
STILL_HERE = 0
ANOTHER_HOST_FAILED = 255
# It answers in lines of this mark and JSON. A login script may print other lines before them.
MARK = b"\x1eshoal "


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]
    workers: int
    topology: str = "auto"
    timeout: float = DEFAULT_TIMEOUT  # seconds that a rank waits for another
    time_limit: float = math.inf  # seconds for the whole job
    show_output: bool = True
    label_output: bool = True  # start each line with its rank; otherwise stdout is left alone
    log_folder: str | None = None  # gets each rank's unfiltered output
    stop_grace: float = GRACE  # seconds for the workers to end after a stop signal
    restarts: int = 0
    initial: int | None = None  # the workers that an elastic loop starts with; by default all
    hosts: Sequence[Host] = ()  # filled in order; without any, this host
    interface: str | None = None  # that the hosts talk over
    # With the same command started on every host: which this is, and where the first listens.
    own_host: int | None = None
    port: int = 0
    host_timeout: float = dataclasses.field(default_factory=environment.host_timeout)
    start_timeout: float = dataclasses.field(default_factory=environment.start_timeout)

    def __post_init__(self) -> None:
        hosts = fill([Host(*host) for host in self.hosts], self.workers)
        object.__setattr__(self, "hosts", hosts)
        most = max((host.slots for host in hosts), default=self.workers)
        if environment.is_foreign_rank():
            self._check_as_rank()
        elif not 1 <= most <= native.max_workers:
            raise ConfigError(f"A host runs 1 to {native.max_workers} workers, not {most}.")
        if not self.command:
            raise ConfigError("Give the command to run, such as: shoal run -n 2 python train.py")
        if math.isnan(self.timeout) or self.timeout <= 0:
            raise ConfigError(f"The timeout is a positive number of seconds, not {self.timeout}.")
        if not 0 <= self.port < 65536:
            raise ConfigError(f"A port is a number below 65536, not {self.port}.")
        if self.initial is not None and self.initial < 1:
            raise ConfigError(f"The number of workers is 1 or more, not {self.initial}.")
        if self.restarts < 0:
            raise ConfigError(f"The number of restarts is 0 or more, not {self.restarts}.")

    def _check_as_rank(self) -> None:
        starter, _, size, *_ = environment.placement()
        started = f"This process is one of {size} workers of {starter}"
        if self.hosts:
            raise ConfigError(f"{started}, which chooses the hosts: leave out the list of hosts.")
        if self.workers != size:
            raise ConfigError(f"{started}, not of {self.workers}: leave out the number of workers.")
        if self.restarts:
            raise ConfigError(
                f"{started}, so Shoal cannot restart the job. Leave out the restarts, or let Shoal "
                "start the workers from a list of hosts."
            )

    @property
    def cluster(self) -> Cluster:
        """Another launcher's workers count as one host, until they have met."""
        hosts = tuple(k for k, host in enumerate(self.hosts) for _ in range(host.slots))
        return Cluster(hosts or (0,) * self.workers)


@dataclasses.dataclass(frozen=True)
class Orders:
    """One supervisor's part in a job."""

    job: Job
    restart: int = 0
    index: int = 0  # of its host
    meeting: tuple[str, int] = ("", 0)  # where the first host listens; it picks for a port of 0
    forward: bool = False  # send the output to the launcher, which has other hosts' too
    # For a supervisor that ssh started.
    folder: str | None = None
    variables: dict[str, str] = dataclasses.field(default_factory=dict)

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self:
        fields = json.loads(line)
        try:
            return cls(**fields | {"job": Job(**fields["job"])})
        except TypeError:
            raise ConfigError("Install the same version of Shoal on every host.") from None


# lost: a host is out of reach. refused: a worker rejected its input. ended: the job cannot go on,
# through no worker's fault. died and raised: a worker did. followed: a worker or host noticed that
# another had failed. Of several failures, the cause is the one whose kind comes first here.
Kind = Literal["lost", "refused", "ended", "died", "raised", "followed"]


class Failure(NamedTuple):
    message: str
    exit_code: int = 1
    kind: Kind = "ended"


def frame(*message: object) -> bytes:
    return MARK + json.dumps(message).encode() + b"\n"
