"""The start of a PostgreSQL session, which the broker makes in a guest's place.

A driver will not do, since the stream must be handed on as it is after the login. See
"Frontend/Backend Protocol" in PostgreSQL's manual.
"""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator

from scramp import ScramClient, ScramException, ScramMechanism

from casemate.broker.messages import Refusal
from casemate.broker.rulebook import Route
from casemate.broker.stream import Stream
from casemate.broker.upstreams import Upstreams, explained
from casemate.policy.addresses import Address

VERSION_3 = 3 << 16
CANCEL, TLS, GSS = (1234 << 16 | code for code in (5678, 5679, 5680))
# As the server has it.
MAX_STARTUP = 10_000
ALPN_PROTOCOL = "postgresql"
# SQLSTATE codes.
CONNECTION_REJECTED, INVALID_CATALOG_NAME = b"08004", b"3D000"
_MAX_MESSAGE = 1 << 20
_SCRAM = "SCRAM-SHA-256"
# A role can change its own password, and with it how long a login keeps the broker busy.
_MOST_ROUNDS = 100_000
_OK, _SASL, _SASL_CONTINUE, _SASL_FINAL = (code.to_bytes(4) for code in (0, 10, 11, 12))

Parameters = dict[bytes, bytes]


class ServerError(Refusal):
    def __init__(self, body: bytes) -> None:
        fields = {field[:1]: field[1:].decode(errors="replace") for field in body.split(b"\0")}
        super().__init__(502, f"the database server says: {fields.get(b'M', '')[:500]}")


def message(kind: bytes, body: bytes) -> bytes:
    """The first of a session has no kind."""
    return kind + (len(body) + 4).to_bytes(4) + body


def fatal(reason: str, sqlstate: bytes) -> bytes:
    text = f"casemate: {reason}".replace("\0", " ").encode(errors="replace")
    return message(b"E", b"SFATAL\0VFATAL\0C%b\0M%b\0\0" % (sqlstate, text))


def parameters(body: bytes) -> Parameters:
    *words, last, end = [b"", *body.split(b"\0")]
    names, values = words[1::2], words[2::2]
    if last or end or not words or len(names) != len(values) or not all(names):
        raise Refusal(400, "the session's first message is malformed")
    return dict(zip(names, values, strict=True))


def verifier(password: str) -> str:
    """What the server stores. The password itself would show in its log of statements."""
    *parts, rounds = ScramMechanism(_SCRAM).make_auth_info(password)
    salt, stored, server = (base64.b64encode(part).decode() for part in parts)
    return f"{_SCRAM}${rounds}:{salt}${stored}:{server}"


class Wire:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.unread = b""

    async def take(self, size: int) -> bytes:
        while len(self.unread) < size:
            if not (data := await self.stream.read(ragged=True)):
                raise ConnectionResetError("the connection ended early")
            self.unread += data
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    async def sized(self, most: int) -> bytes:
        if not 4 <= (size := int.from_bytes(await self.take(4))) <= most:
            raise Refusal(400, "this is not PostgreSQL's protocol")
        return await self.take(size - 4)


class Server(Wire):
    address: Address | None = None

    async def _next(self) -> tuple[bytes, bytes]:
        kind, body = await self.take(1), await self.sized(_MAX_MESSAGE)
        if kind == b"E":
            raise ServerError(body)
        return kind, body

    async def _until_ready(self) -> list[tuple[bytes, bytes]]:
        messages = [await self._next()]
        while messages[-1][0] != b"Z":
            messages.append(await self._next())
        return messages

    async def execute(self, *statements: str) -> None:
        for statement in statements:
            await self.stream.write(message(b"Q", statement.encode() + b"\0"))
            await self._until_ready()

    async def log_in(
        self, settings: Parameters, password: str, version: int = VERSION_3
    ) -> list[tuple[bytes, bytes]]:
        """Return what a client that needed no password would have been sent."""
        pairs = b"".join(b"%b\0%b\0" % pair for pair in settings.items())
        await self.stream.write(message(b"", version.to_bytes(4) + pairs + b"\0"))
        greeting = [await self._next()]
        if greeting[0][0] == b"v":
            greeting.append(await self._next())
        kind, body = greeting.pop()
        if kind == b"R" and body.startswith(_SASL):
            try:
                await self._prove(password)
            except (ScramException, ValueError) as error:
                raise Refusal(502, f"the login to the database server failed: {error}") from None
            kind, body = await self._next()
        if (kind, body) != (b"R", _OK):
            raise Refusal(502, f"the database server must take {_SCRAM} logins")
        return [*greeting, (kind, body), *await self._until_ready()]

    async def _prove(self, password: str) -> None:
        # The server takes the user's name from the first message.
        client = ScramClient([_SCRAM], "casemate", password)
        first = client.get_client_first().encode()
        opening = b"%b\0%b%b" % (_SCRAM.encode(), len(first).to_bytes(4), first)
        client.set_server_first(await self._step(opening, _SASL_CONTINUE))
        if int(client.iterations) > _MOST_ROUNDS:
            raise ValueError(f"it asks for over {_MOST_ROUNDS} rounds of hashing")
        final = await asyncio.to_thread(client.get_client_final)
        client.set_server_final(await self._step(final.encode(), _SASL_FINAL))

    async def _step(self, said: bytes, expected: bytes) -> str:
        await self.stream.write(message(b"p", said))
        kind, body = await self._next()
        if kind != b"R" or not body.startswith(expected):
            raise ValueError("its messages are out of order")
        return body[4:].decode()


@contextlib.asynccontextmanager
async def dial(upstreams: Upstreams, route: Route) -> AsyncIterator[Server]:
    """A connection over verified TLS, on which nothing has been said."""
    async with explained(route):
        stream, address = await upstreams.open_stream(route)
    server = Server(stream)
    try:
        async with explained(route):
            await server.stream.write(message(b"", TLS.to_bytes(4)))
            # Bytes that follow the answer could pass for the server's.
            if await server.take(1) != b"S" or server.unread:
                raise Refusal(502, f"{route.site.host} has no TLS, which a credential needs")
            await server.stream.start_tls(route.rulebook.upstream_tls(None), route.site.host)
        server.address = address
        yield server
        server.stream.close()
    finally:
        server.stream.abort()
