"""The plain data that passes between the processes of the engine.

The front takes users' requests. The leader is rank 0, which runs the scheduler, and the followers are the
other ranks. A world is one set of ranks, which is replaced if a rank is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from tp_engine.config import Fault
from tp_engine.declarations.adapters import Adapter

INT32_BYTES = 4
# A sequence's error starts with this if its own grammar is at fault. Any other error is the engine's.
GRAMMAR_FAILED = "the grammar failed"
NO_TOKEN_IS_ALLOWED = f"{GRAMMAR_FAILED}: it can go on with none of allowed_token_ids"
NEEDS_NEW_SCALES = "the adapter could overflow the KV cache under its present scales"


class Message(Struct, tag=True, omit_defaults=True):
    """The base of all that crosses the socket between the front and the leader.

    Decoding checks each field's type.
    """


def printable(text: str) -> str:
    """Escape whatever is not valid Unicode, which no message can hold.

    An error may quote such a file name.
    """
    return text.encode(errors="backslashreplace").decode()


# From the front to the leader.


class RequestParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The part of `SamplingParams` that the leader acts on, with the model's defaults filled in."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int = 0
    priority: int = 0
    processed_logprobs: bool = False  # From the engine's `logprobs_mode`.

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class Pixels(Struct, frozen=True, array_like=True):
    """One input of a vision tower: an image or a tile, already resized.

    The tower reads `value * scale + shift`, with one scale and one shift for each colour.
    """

    height: int
    width: int
    values: bytes  # uint8 [height, width, 3]
    scale: tuple[float, ...]
    shift: tuple[float, ...]

    @classmethod
    def of(cls, values: NDArray[np.uint8], scale: Sequence[float], shift: Sequence[float]) -> "Pixels":
        height, width, _ = values.shape
        return cls(height, width, values.tobytes(), tuple(map(float, scale)), tuple(map(float, shift)))


class Span(Struct, frozen=True, array_like=True):
    """A run of a prompt's positions whose inputs are not looked up by token id.

    It corresponds to a multimodal placeholder in vLLM. The prompt's token ids there are only placeholders.
    """

    offset: int
    length: int
    content_hash: bytes  # Stands for the payload in the prefix hash of each page that the span overlaps.
    payload: bytes  # float32 [length, hidden]: the input embeddings. It is empty for an image.
    image: Pixels | None = None  # If set, the vision tower computes the embeddings from it.

    @classmethod
    def of_image(cls, offset: int, length: int, image: Pixels) -> "Span":
        digest = sha256(repr((image.height, image.width, image.scale, image.shift)).encode())
        digest.update(image.values)
        return cls(offset, length, digest.digest(), b"", image)

    @property
    def end(self) -> int:
        return self.offset + self.length


class Request(Message):
    """One sequence to generate. If its world is lost, it is sent again with the output so far."""

    id: int
    tokens: list[int]  # The prompt, then any output.
    prompt_len: int
    max_len: int  # Of prompt and output together.
    params: RequestParams
    seed: int  # 64 bits, drawn from the user's seed and the choice's index.
    stop_ids: frozenset[int] = frozenset()
    adapter: int = 0  # The LoRA adapter's number, or 0 for the base model.
    adapter_load: int = 0  # That adapter's `load_id`.
    adapter_name: str | None = None  # For KV events.
    cache_salt: bytes = b""  # Only requests with the same salt share cached prefixes.
    # Whether the prompt ends with a user's turn. A template may rewrite what follows it in the next turn.
    ends_with_user_turn: bool = False
    spans: tuple[Span, ...] = ()  # In order of position, with no overlap.
    score_from: int | None = None  # The first prompt position whose logprob is still wanted.
    grammar: str | None = None
    allowed_tokens: bytes | None = None  # A bit for each token id that may be written, lowest first.
    bad_words: list[list[int]] = field(default_factory=list)  # Token sequences that must not be generated.
    # Shared by the `n` choices of one prompt, which differ only in the fields of `Sibling`.
    prompt_id: int | None = None
    # The sequences of one group get one fair share of the batch between them. None is a group of one.
    group: int | None = None
    # For a pooling model, whose requests have no output tokens:
    pool_from: int = 0  # The first position that is pooled.
    second_segment: int = 0  # The first position of token type 1, or 0 if there is none.


class Sibling(Message):
    """The short form, on the socket, of a request that has the same `prompt_id` as the one before it."""

    id: int
    output: list[int]
    max_len: int
    seed: int


class SameSettings(Message):
    """The short form, on the socket, of a request that has the same `SETTINGS` as the one before it."""

    request: Request


# The fields of a request that do not depend on its prompt, and that can be large.
SETTINGS = ("params", "stop_ids", "grammar", "bad_words")


class Cancel(Message):
    """Abort a sequence, unless it has already finished."""

    id: int


class Withdraw(Message):
    """Cancel these sequences, which another replica is to run, and answer with `Withdrawn`."""

    ids: list[int]


class Vocabulary(Message):
    """The tokenizer for structured output. It is sent before a world's first request that has a grammar."""

    tokenizer_json: str


class ClearCache(Message):
    """Reset the prefix cache. Running requests keep their pages."""

    # Counts the replica's resets. A new world is sent the last one again, which a lost world may have missed.
    number: int


class LoadAdapter(Message):
    """Write an adapter into a slot that no request is using, and answer with `AdapterAnswer`."""

    number: int
    adapter: Adapter
    # Whether it restores what an earlier world had. There is then no answer, and a failure ends the world.
    is_replay: bool = False


class StartProfile(Message):
    """Start every rank's profiler, and answer with `ProfilerAnswer`."""

    stem: Path  # See `trace_path`.


class StopProfile(Message):
    """Have every rank write its trace, and answer with `ProfilerAnswer`."""


def trace_path(stem: Path, rank: int) -> Path:
    """Where a rank writes its Chrome trace, on its own host."""
    return Path(f"{stem}-rank{rank}.pt.trace.json")


Command = Request | Cancel | Withdraw | Vocabulary | ClearCache | LoadAdapter | StartProfile | StopProfile


# From the leader to the front.


class FailureKind(StrEnum):
    """Why a step or a world failed."""

    ERROR = "error"  # A rank raised an exception.
    OOM = "oom"
    NAN = "nan"  # The model's output is not finite.
    LOST = "lost"  # A rank's process ended.
    HANG = "hang"


class FinishReason(StrEnum):
    """Why the leader ended a sequence."""

    STOP = "stop"
    LENGTH = "length"
    ERROR = "error"


@dataclass
class Stats:
    """The engine's statistics: cumulative counters, and from `tp_size` on, gauges of its present state."""

    steps: int = 0
    graph_steps: int = 0  # Replayed from a graph.
    overlapped_steps: int = 0  # Launched while the previous step was still in flight.
    failed_steps: int = 0
    recovered_steps: int = 0  # Failed steps that a successful one has followed.
    preemptions: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    sampling_steps: int = 0  # Summed over sequences: the steps in which each gained tokens.
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    encoded_images: int = 0  # Inputs of the vision tower. Each tile of an image is one.
    ranks_lost: int = 0
    tp_size: int = 0
    pp_size: int = 0
    pages: int = 0
    pages_in_use: int = 0  # Held by requests.
    states_in_use: int = 0  # The slots for recurrent states that requests hold.
    running: int = 0
    waiting: int = 0


@dataclass
class FailureRecord:
    """One failure and what was done about it, as the log and --stats show it."""

    step: int
    kind: FailureKind
    ranks: list[int]
    cause: str
    traceback: str
    batch: dict[str, int]
    requests: list[int]
    action: str
    seconds_to_recover: float | None = None
    replica: int = 0


class Logprob(NamedTuple):
    """A token's logprob, which by default is from before temperature and penalties."""

    value: float
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first
    rank: int = 1  # One more than the number of likelier tokens.


class Finish(Struct):
    """Says that a sequence has finished, and why. None of its tokens follows this."""

    id: int
    reason: FinishReason
    error: str | None = None
    pooled: bytes | None = None  # float32 [width]: a pooling model's result


class PageContents(Struct, array_like=True, gc=False):
    """What a cached page holds, from which another program can derive a hash of its own."""

    parent: bytes | None  # The hash of the page before it, if there is one.
    tokens: bytes  # As 32-bit integers.
    adapter_name: str | None


class CachedPage(Struct, array_like=True, gc=False):
    """Where the page with a prefix hash is now."""

    hash: bytes
    tier: Literal["device", "host"] | None  # None once it has left the prefix cache.
    contents: PageContents | None = None  # Sent when the page is first cached, if events are published.


class CacheChanges(Struct, array_like=True):
    """The pages that have entered, left or moved within the prefix cache since the last report."""

    pages: list[CachedPage]
    is_whole: bool = False  # Whether these are all the pages that are cached.


class Progress(Message):
    """The output of a committed step, like vLLM's `EngineCoreOutputs`.

    `ids` and `tokens` are parallel lists, and `logprobs` is keyed by an index into them.
    """

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: dict[int, Logprob] = field(default_factory=dict)
    # By the id of the choice that computed them, which does so for its siblings too.
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    cached_tokens: dict[int, int] = field(default_factory=dict)  # By request id.
    preempted: list[int] = field(default_factory=list)  # The requests preempted since the last step.
    cache_changes: CacheChanges | None = None
    finished: list[Finish] = field(default_factory=list)
    failure: FailureRecord | None = None
    stats: Stats = field(default_factory=Stats)


class Began(Message):
    """Names the requests of a step that is about to run, so that the front has suspects if the world dies.

    It is sent only for a step with new requests or an injected fault.
    """

    step: int
    ids: list[int]


class Withdrawn(Message):
    """The leader's answer to `Withdraw`. No token of these sequences follows it."""

    ids: list[int]


class AdapterAnswer(Message):
    """The leader's answer to `LoadAdapter`."""

    error: str | None = None


class ProfilerAnswer(Message):
    """The leader's answer to `StartProfile` or `StopProfile`."""

    error: str | None = None


# Between the leader and the followers.


class Injection(Struct, frozen=True):
    """A fault for one rank to inject into a step."""

    fault: Fault
    draw: float  # From 0 up to 1. It chooses among the points in the step that the fault allows.


class BlockTables(NamedTuple):
    """Says where a plan's block tables are on the ranks, and how they have changed since the last plan."""

    rows: bytes  # int32 [sequences]: the row of the ranks' tables that each sequence has while it runs.
    changes: list[tuple[int, int, int, bytes]]  # (row, table, first entry, int32 pages from there on)

    @classmethod
    def whole(cls, sequences: Sequence[Sequence[Sequence[int]]]) -> "BlockTables":
        """Put all the pages of these sequences' tables in the first rows, whatever those held.

        This is for a model runner that the scheduler's plans do not reach: in warm-up, or a draft model's.
        """
        changes = [
            (row, table, 0, np.asarray(pages, np.int32).tobytes())
            for row, tables in enumerate(sequences)
            for table, pages in enumerate(tables)
        ]
        return cls(np.arange(len(sequences), dtype=np.int32).tobytes(), changes)


class CatchUp(Struct):
    """Tokens that a drafter has not seen yet, and must read before it drafts. All its fields are int32."""

    token_ids: bytes  # [tokens]
    query_lens: bytes  # [sequences that catch up]
    context_lens: bytes  # The same.
    sequences: bytes  # The same: each one's index in the step.

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) // INT32_BYTES


class Drafting(Struct):
    """Asks for a drafter's passes at the end of a step. Each `bytes` field is an array of int32."""

    length: int  # The drafts to make for each of `sequences`. It is 0 if there are none.
    sequences: bytes  # The indices of the step's sequences that get drafts, in ascending order.
    ends: bytes  # For each of those, the first position that the drafter may not write to.
    # For a drafter that reads the next token: the one after each sequence's last, or -1 if it is sampled.
    next_ids: bytes = b""
    catch_up: CatchUp | None = None

    @property
    def num_sequences(self) -> int:
        return len(self.sequences) // INT32_BYTES


class TowerWork(Struct):
    """Some layers of the vision tower for one image. The last layer is followed by the projector."""

    key: bytes  # The image's, in the encoder cache.
    start: int
    stop: int
    cache_rows: bytes  # int32 [tokens]: where the image's embeddings go in the encoder cache
    image: Pixels | None  # Only with the first layer. The tower holds its states for the later ones.


class ImageBlock(NamedTuple):
    """A run of a step's tokens that belong to one image, and all see each other."""

    sequence: int  # Its index in the step.
    start: int  # An index into the step's tokens.
    stop: int
    context_len: int  # The position after the image.


class ImageTokens(Struct):
    """The tokens of a step whose embeddings come from the encoder cache. Each `bytes` field is int32."""

    indices: bytes  # [image tokens], into the step's tokens
    cache_rows: bytes  # [image tokens]
    mrope_positions: bytes  # [image tokens, 3]: time, row and column. It is empty without M-RoPE.
    blocks: list[ImageBlock]


class StepPlan(Struct):
    """A step's inputs for every rank, like vLLM's `SchedulerOutput`.

    They determine the step's sequence of collectives. Each `bytes` field is an array of int32, unless its
    comment says otherwise.
    """

    # [tokens]. A negative id is carried over from the step before, in which the sequence's first sampling row
    # was -1 - id. It stands for the last token sampled there, or, among the drafts, for one drafted there.
    token_ids: bytes
    query_lens: bytes  # [sequences]
    context_lens: bytes  # [sequences], on the assumption that the step before accepts all its drafts
    tables: BlockTables
    rows: bytes  # [rows]: the logits indices, into `token_ids`.
    carries_tokens: bool = False  # Whether any id is negative.
    samples_later: bool = False  # Whether the step stops after its forward, until it is told to sample.
    draft_counts: bytes = b""  # [sequences]: how many of each one's last tokens are drafts. Empty means none.
    drafting: Drafting | None = None
    # The step's parts of the requests' spans: an index into `token_ids`, and the embeddings from there on.
    embeddings: list[tuple[int, NDArray[np.float32]]] = field(default_factory=list)
    tower: list[TowerWork] = field(default_factory=list)  # It runs before the model's forward.
    images: ImageTokens | None = None
    # [tokens]: each token's row of the RoPE tables. If it is empty, that is the token's position.
    rope_positions: bytes = b""
    # Each sequence's LoRA adapter. If it is empty, all use the base model.
    adapters: list[int] = field(default_factory=list)
    # `SamplingBatch.settings`, if each rank is to draw from its own slice of the logits.
    plain_settings: bytes = b""
    # For a model with recurrent states. Empty starts every sequence anew, and saves nothing.
    state_sources: bytes = b""  # [sequences]: the slot of each one's initial state, or -1 at its start.
    state_saves: bytes = b""  # [saves, 2]: a place in `token_ids`, and the slot for the state after it.
    # For a pooling model, each of whose `rows` is a sequence's last token.
    pool_starts: bytes = (
        b""  # [rows]: the index of the first token that is pooled. Empty means the row's own.
    )
    second_segments: bytes = b""  # [sequences]: as in `Request`. Empty means that all tokens have type 0.
    injection: Injection | None = None
    step: int = 0

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) // INT32_BYTES

    @property
    def num_sequences(self) -> int:
        return len(self.query_lens) // INT32_BYTES

    @property
    def num_rows(self) -> int:
        return len(self.rows) // INT32_BYTES


class PageMove(NamedTuple):
    """A copy of one KV cache page, from the device to the host's cache or back."""

    to_host: bool
    page: int
    host_page: int
    is_state: bool = False  # If set, `page` and `host_page` are slots for recurrent states.


class PageMoves(Struct):
    """Copies between the KV pool and the host's cache, in order."""

    moves: list[PageMove]


class ProfilerAction(Enum):
    """What a rank's profiler can be told to do."""

    MARK_NVTX = auto()  # From now on.
    START = auto()
    SAVE = auto()  # Stop, and write the trace.
    DISCARD = auto()  # Stop, if it has started.


class ProfilerCommand(Struct):
    """An action for every rank's profiler."""

    action: ProfilerAction
    stem: Path = Path()  # See `trace_path`.


class Failure(Struct):
    """A rank's report that a step or a command failed there."""

    kind: FailureKind
    rank: int
    cause: str
    traceback: str = ""
    tokens: tuple[int, ...] = ()  # For NAN: the indices of the step's tokens whose results were not finite.
    is_drafters: bool = False  # Whether it was in a drafter's pass, after the model's own had succeeded.

    def __post_init__(self) -> None:
        self.cause = printable(self.cause)
        self.traceback = printable(self.traceback)


# Between the scheduler and the leader's own model runner, which chooses every token.

ROW_SETTINGS = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4"), ("seed", "u8")]
)


class LogitEdits(NamedTuple):
    """Sparse changes to one row of logits.

    A penalty divides a positive logit and multiplies a negative one. Then the addend is added.
    """

    ids: NDArray[np.int64]  # [edits], each at most once
    penalties: NDArray[np.float32]  # [edits]
    addends: NDArray[np.float32]  # [edits]


class RowExtras(Struct):
    """What sampling one row needs beyond `ROW_SETTINGS`: logit edits, a token mask or logprobs."""

    edits: LogitEdits | None = None
    allowed: bytes | None = None  # A bit for each token id, lowest first.
    top_logprobs: int | None = None  # If set, report the row's logprob and this many of the likeliest.
    target: int | None = None  # Report on this token, not the sampled one.
    # If set, the logprobs are those of the distribution that is sampled with these settings.
    processed_with: RequestParams | None = None


class SamplingBatch(Struct):
    """How to sample each of a step's rows."""

    settings: bytes  # ROW_SETTINGS [rows]
    extras: dict[int, RowExtras]  # By row.

    @property
    def is_plain(self) -> bool:
        """Whether each rank can sample from its own shard of the logits, with no need to gather them."""
        if self.extras:
            return False
        rows = np.frombuffer(self.settings, ROW_SETTINGS)
        rows = rows[rows["temperature"] > 0]
        return not ((rows["top_k"] > 0) | (rows["top_p"] < 1) | (rows["min_p"] > 0)).any()


class StepResult(Struct):
    """A step's sampled tokens, logprobs and new drafts, like vLLM's `ModelRunnerOutput`."""

    tokens: list[int]  # [rows]
    logprobs: dict[int, Logprob]  # By row.
    drafts: list[list[int]]  # [drafting sequences, length]
    # With speculation: the device's time for the model's pass, and then for any drafter's passes.
    seconds: list[float] = field(default_factory=list)
    pooled: NDArray[np.float32] | None = None  # [rows, width], in place of the tokens
