"""Every default limit, in one place."""

from dataclasses import dataclass

from multimodal_kit.errors import ConfigurationError

MB = 1024 * 1024


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a store takes in. Pass your own as `Store(limits=Limits(...))`."""

    max_bytes: int = 2048 * MB
    """One file. Files stream into a durable store."""
    max_decoded_bytes: int = 256 * MB
    """An image or a document, which is read whole; also an archive's unpacked size."""
    max_pixels: int = 210_000_000
    max_pages: int = 5_000
    max_members: int = 200
    """Files that are unpacked from one mail or archive, with those of any that it contains."""
    max_nesting: int = 5
    """Mails and archives inside one another, counting the outermost."""
    max_duration: float = 12 * 3600
    """Seconds of audio or video."""
    conversion_timeout: float = 300
    """Seconds to read or draw one SVG, PDF or document."""
    conversion_memory: int = 1024 * MB
    """Bytes of memory that the process which does so may take."""
    max_download_bytes: int = 512 * MB
    max_redirects: int = 5
    download_timeout: float = 120
    """Seconds for a whole download."""
    cache_bytes: int = 32 * MB
    """Renditions and derived text kept in memory."""
    cached_sessions: int = 256
    """Histories kept in memory beyond those that the application holds."""
    memory_traces: int = 1_000
    """Traces that an in-memory store keeps."""
    turn_wait: float = 300
    """Seconds that a turn waits for its session."""
    turn_lease: float = 30
    """Seconds after which a dead worker's hold on a session lapses."""
    storage_wait: float = 60
    """Seconds to wait for a database or a bucket that is locked, restarting or silent."""
    database_connections: int = 8
    """The most that one store opens to PostgreSQL."""
    max_user_bytes: int | None = None
    """Of the originals kept for one user or library. Equal files count once."""
    max_user_files: int | None = None
    session_retention: float | None = None
    """Seconds after its last use that a session is erased."""
    trace_retention: float | None = None
    """Seconds after its turn that a trace is erased."""


@dataclass(frozen=True, kw_only=True)
class GatewayLimits:
    """Pass your own as `Gateway(limits=GatewayLimits(...))`. Rates are for each user and worker."""

    max_request_bytes: int = 32 * MB
    """A JSON body, with its base64."""
    max_history_bytes: int = 128 * MB
    """The body of a request to `/v1` or `/ai-sdk`, which holds a whole history and its files."""
    max_upload_bytes: int = 512 * MB
    max_parts: int = 50
    max_text: int = 200_000
    """Characters in one message."""
    requests_per_minute: int = 600
    turns_per_minute: int = 60
    downloads_per_minute: int = 3_000
    """Requests for signed URLs' media, counted against its owner."""
    max_concurrent: int = 16
    """Turns, uploads and calls that are under way."""
    link_seconds: float = 600
    """The life of a signed URL."""
    history_link_seconds: float = 30 * 24 * 3600
    """The life of a signed URL in an answer of `/v1` or `/ai-sdk`, which the client keeps."""
    keep_alive: float = 5
    """Seconds of silence after which a stream gets a space."""
    client_timeout: float = 60
    """Seconds that a client may neither send what it owes nor read what it is sent."""
    max_call_seconds: float = 3600
    """Of one voice connection, whose user is checked only at its start."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (isinstance(value, int | float) and value > 0):
                raise ConfigurationError(f"GatewayLimits.{name} must be above 0, not {value!r}.")


# Of what history stores.
MAX_JSON_DEPTH = 100  # objects and lists inside one another; the parser gives up near 200

# Settings of `Agent`.
MAX_ROUNDS = 25
MAX_GENERATIONS = 8
MAX_TOOL_OUTPUT = 200_000  # characters
TOOL_TIMEOUT = 300.0
OUTPUT_RETRIES = 2

# Settings of each adapter.
CONNECT_TIMEOUT = 10.0
REQUEST_TIMEOUT = 600.0  # for a whole response that is not streamed
STALL_TIMEOUT = 120.0  # of silence in a stream
MAX_RETRIES = 2
MAX_RETRY_WAIT = 60.0  # a longer Retry-After is an error, not a wait
MAX_EVENT_BYTES = 64 * MB

# Of a spoken conversation.
MAX_UTTERANCE = 120.0  # seconds; longer speech is recognised in parts, and stays one turn
MAX_AUDIO_AHEAD = 10.0  # seconds of unplayed speech at which synthesis waits for the player
MAX_UNREAD_EVENTS = 10_000

# Of MCP and A2A.
MAX_INLINE_BYTES = MAX_EVENT_BYTES // 2  # of one file, which base64 makes a third larger
MAX_LINKS = 20  # that are followed in one result
KEEP_TASKS = 600.0  # seconds for which a server keeps a task that has ended
MAX_KEPT_TASK_BYTES = 256 * MB  # of all such tasks

# Of the viewer.
ADDRESS_SECONDS = 900.0
