"""Every message of the wire protocol. docs/protocol.md describes them for authors of other clients."""

import math
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, field

from busrun.protocol.lifecycle import Fate, State
from busrun.protocol.model import After, Json, JsonTable, Model
from busrun.protocol.names import is_glob, matches, new_id
from busrun.protocol.records import MOST_BATCH_BYTES, Id, Mark
from busrun.protocol.snapshot import Count, Follower, Name, Snapshot

CHUNK_BYTES = 1024 * 1024

MOST_NAMES, MOST_GLOBS, MOST_KINDS = 10_000, 32, 32
MOST_EVALUATORS = 1000


def _has_few_globs(target: list[str]) -> list[str]:
    if sum(map(is_glob, target)) > MOST_GLOBS:
        raise ValueError(f"there may be at most {MOST_GLOBS} globs")
    return target


Target = Annotated[
    list[Annotated[str, Meta(max_length=256)]],
    Meta(min_length=1, max_length=MOST_NAMES),
    After(_has_few_globs),
]
Seconds = Annotated[float, Meta(ge=0)]
Chunk: TypeAlias = Any
"""Part of a blob, as bytes or a memoryview. It travels as a second frame, so that nothing has to copy it."""


def _everything() -> Any:
    return field(default_factory=lambda: ["*"])


class Blob(Model):
    """One module's weights, stored by the coordinator."""

    id: Id
    size: Count
    crc32: Count


class PeftAdapter(Model):
    """What it takes to write a module's weights as PEFT's own files."""

    name: str
    config: str
    """The text of adapter_config.json."""
    prefix: str
    """Of the keys in the module that PEFT has adapted."""
    stored_prefix: str
    """What stands in its place in PEFT's file."""


class Weights(Model, kw_only=True):
    """A worker's modules as they were at one safe point."""

    step: Count
    basis: Mark | None = None
    modules: dict[str, Blob]
    available: list[str] = []
    """The keys of all the worker's modules, sent or not."""
    peft: dict[str, PeftAdapter] = {}


class Score(Model):
    """What an evaluator made of weights from its queue."""

    evaluator: Name
    step: Count
    basis: Mark
    values: dict[str, float]


class Outcome(Model):
    """What became of a command on one rank."""

    fate: Fate
    snapshot: Snapshot
    message: str | None = None
    weights: Weights | None = None
    result: Json = None


class Message(Model, kw_only=True, tag_field="type"):
    id: Id = field(default_factory=new_id)

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


# From a client to the coordinator


class Ping(Message, tag="ping"):
    folder: int | None = None
    """From the connection file. The coordinator of another folder refuses all that follows on this connection."""


class Status(Message, tag="status"):
    target: Target


class Wait(Message, tag="wait"):
    target: Target
    step: Count | None = None
    state: State | None = None
    timeout: Seconds | None = None


class Command(Message, tag="command"):
    name: Annotated[str, Meta(max_length=64)]
    target: Target
    args: JsonTable = {}
    timeout: Seconds | None = None
    pinned: dict[Name, str] | None = None
    """Set when a command is sent again: the incarnation of each worker that it was accepted for, as far as known."""
    age: Seconds = 0
    """Since it was first sent."""


class Withdraw(Message, tag="withdraw"):
    """Takes back the command or wait with this id. The coordinator passes it on to workers as it is."""


class Columns(Model):
    """The part of the records that a reader needs. It may get more."""

    metrics: Annotated[list[str], Meta(max_length=MOST_NAMES), After(_has_few_globs)] = _everything()
    first_step: Count = 0
    last_step: Count = 2**63 - 1

    def wants(self, key: str) -> bool:
        return key in self.metrics or matches(key, self.metrics)

    def overlaps(self, first_step: int, last_step: int) -> bool:
        return first_step <= self.last_step and last_step >= self.first_step


class Read(Message, tag="read"):
    after: Count = 0
    target: Target = _everything()
    kinds: Annotated[list[str], Meta(max_length=MOST_KINDS)] | None = None
    branches_of: Target = _everything()
    """Whatever the target, since an evaluator's scores stand or fall with its trainer's branch."""
    follow: bool = False
    """With nothing new to read, answer when there is something."""
    columns: Columns | None = None
    """With it, records that are stored as row groups come as those."""


class Put(Message, tag="put"):
    blob: Id
    offset: Count
    data: Chunk


class Get(Message, tag="get"):
    blob: Id
    offset: Count
    size: Annotated[int, Meta(gt=0, le=CHUNK_BYTES)] = CHUNK_BYTES


class Release(Message, tag="release"):
    blobs: list[Id]


class Rekey(Message, tag="rekey"):
    """The list of invitations has changed."""


class Launch(Message, tag="launch"):
    """A launcher's word on a process of its own: `starting` when it is spawned, and its ending when it exits."""

    token: Id
    snapshot: Snapshot
    guessed: bool = False
    """The process chooses its own name, and this is only the likeliest."""


# From a worker to the coordinator


class Order(Message, tag="order"):
    """A command, as one worker gets it."""

    name: str
    args: JsonTable
    by: str
    seal: str = ""
    """By which a later coordinator knows that it was given so."""


class Obeyed(Model):
    order: Order
    outcome: Outcome


class Hello(Message, tag="hello"):
    incarnation: Id
    snapshot: Snapshot
    commands: list[str]
    token: Id | None = None
    follower: Follower | None = None
    rescore: bool = False
    age: Seconds = math.inf
    """Since this incarnation began."""
    recent: list[Obeyed] = []
    """Its last commands, whose events a coordinator may have taken with it."""


class Report(Message, tag="report"):
    snapshot: Snapshot


class Records(Message, tag="records"):
    mark: Mark
    basis: Mark | None
    rows: Annotated[bytes, Meta(max_length=MOST_BATCH_BYTES)]


class Ack(Message, tag="ack"):
    """Answers the order with this id."""

    outcome: Outcome
    latest: Snapshot | None = None
    """Where the worker stands now, if it has moved on since the outcome's snapshot."""
    records: Records | None = None
    """Taken as if it had been sent just before."""


class Branch(Message, tag="branch"):
    branch: Id
    ancestors: list[Mark]


class Offer(Message, tag="offer"):
    weights: Weights
    followers: Annotated[list[Name], Meta(max_length=MOST_EVALUATORS)] = []
    queued: Annotated[list[Name], Meta(max_length=MOST_EVALUATORS)] = []
    """Those for whom these weights wait behind earlier ones, and replace none."""
    oldest: Count = 0
    """The trainer has stored the scores of all earlier steps."""
    final: bool = False


class Take(Message, tag="take"):
    pass


class Scored(Message, tag="scored"):
    weights: Weights
    aborted: bool = False
    values: dict[str, float] = {}


class Recovered(Message, tag="recovered"):
    """What `recover` has done about a bad step, for the journal."""

    step: Count
    action: Literal["repeat", "skip", "hold"]
    text: Annotated[str, Meta(max_length=4000)]
    snapshot: Snapshot


class Bye(Message, tag="bye"):
    snapshot: Snapshot
    outcomes: dict[Id, Outcome] = {}
    """The answers to the orders that were open. They come with the ending, so that `status` never lags them."""


# From the coordinator


class Reply(Message, tag="reply"):
    """The successful end of the request with this id. Which fields are set depends on the request."""

    snapshots: list[Snapshot] = []
    outcomes: list[Outcome] = []
    timed_out: bool = False
    events: list[dict[str, Any]] = []
    cursor: int = 0
    newest: int = 0
    closed: bool = False
    missing: Count = 0
    """How many events up to the cursor, and after the request's, were lost to damage."""
    data: Chunk = b""
    allowance: Count | None = None
    """After a put or a get: the bytes that this connection should have on their way, at most."""
    weights: Weights | None = None


class Error(Message, tag="error"):
    code: str
    message: str


class Progress(Message, tag="progress"):
    """Says what the request with this id is waiting for."""

    text: str
    pinned: dict[str, str] | None = None


class Followers(Message, tag="followers"):
    followers: list[Follower]
    expected: list[Name] = []
    """The trainer's evaluators that are live, those that are only starting included."""
    completed: list[Name] = []
    terminated: list[Name] = []
    queues: dict[Name, list[Mark]] = {}
    scores: list[Score] = []


class Scores(Message, tag="scores"):
    scores: list[Score]


FromClient = Ping | Status | Wait | Command | Withdraw | Read | Put | Get | Release | Launch | Rekey
FromWorker = Hello | Report | Ack | Records | Branch | Offer | Take | Scored | Recovered | Bye
FromCoordinator = Reply | Error | Progress | Order | Withdraw | Followers | Scores | Ping
