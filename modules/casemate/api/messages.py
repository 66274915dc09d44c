"""The requests of E2B's process service, in protobuf's JSON form."""

import signal
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

# Linux's MAX_ARG_STRLEN, less the terminating NUL.
MAX_VARIABLE_BYTES = (128 << 10) - 1


def _check_variable_sizes(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if (size := len(f"{name}={value}".encode())) > MAX_VARIABLE_BYTES:
            raise ValueError(f"{name[:100]} has {size} bytes; the limit is {MAX_VARIABLE_BYTES}")
    return env


Word = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Environment = Annotated[
    dict[Annotated[str, Field(pattern=r"^[^\x00=]+$")], Word],
    Field(max_length=1024),
    AfterValidator(_check_variable_sizes),
]


def _signal_number(value: object) -> object:
    """E2B names two signals. Any other is given by number, as protobuf allows."""
    names: dict[object, int] = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}
    return names.get(value, value) if isinstance(value, str) else value


class Command(BaseModel, extra="forbid"):
    cmd: Word = Field(min_length=1)
    args: list[Word] = Field([], fail_fast=True)
    envs: Environment = {}
    cwd: Word = ""


class Size(BaseModel, extra="forbid"):
    rows: int = Field(0, ge=0, le=65535)
    cols: int = Field(0, ge=0, le=65535)


class Pty(BaseModel, extra="forbid"):
    size: Size = Size()

    @property
    def rows_and_columns(self) -> tuple[int, int]:
        return self.size.rows, self.size.cols


class Start(BaseModel, extra="forbid"):
    process: Command
    pty: Pty | None = None
    tag: str = ""
    stdin: bool = True


class Selector(BaseModel, extra="forbid"):
    pid: int = Field(0, ge=0, lt=1 << 32)
    tag: str = ""


class Select(BaseModel, extra="forbid"):
    process: Selector


class Input(BaseModel, extra="forbid", val_json_bytes="base64"):
    stdin: bytes = b""
    pty: bytes = b""


class Data(BaseModel, extra="forbid"):
    input: Input


class StreamInput(BaseModel, extra="forbid"):
    start: Select | None = None
    data: Data | None = None
    keepalive: dict[str, None] | None = None


class Update(Select):
    pty: Pty


class SendInput(Select):
    input: Input


class SendSignal(Select):
    signal: Annotated[int, BeforeValidator(_signal_number), Field(ge=1, le=64)]
