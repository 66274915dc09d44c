"""Holds a git push to the branches that its credential names. See gitprotocol-pack(5)."""

import contextlib
import re

from casemate.broker.messages import Fields, Refusal
from casemate.broker.outgoing import Outgoing
from casemate.policy.compiled import Credential
from casemate.policy.github import push_refusal
from casemate.policy.problems import show

MAX_COMMAND_BYTES = 256 << 10
_SIZE = re.compile(rb"[0-9a-f]{4}")
_OBJECT = rb"(?:[0-9a-f]{40}|[0-9a-f]{64})"
_SHALLOW = re.compile(rb"shallow %b\n?" % _OBJECT)
_COMMAND = re.compile(rb"%b %b ([^\x00-\x20\x7f]{1,1024})(?:\0([ -~]*))?\n?" % (_OBJECT, _OBJECT))
_FLUSH = b"0000"
_BAND_BYTES = 995


class Rejection(Refusal):
    """In the form that git shows beside each branch."""

    def __init__(self, refs: list[bytes], ref: str, reason: str, abilities: list[bytes]) -> None:
        super().__init__(403, f"{reason}: {show(ref)}")
        lines = [b"unpack ok\n", *(b"ng %b casemate: %b\n" % (r, reason.encode()) for r in refs)]
        report = b"".join(map(_packet, lines)) + _FLUSH
        if b"side-band-64k" in abilities:
            starts = range(0, len(report), _BAND_BYTES)
            report = b"".join(_packet(b"\1" + report[at : at + _BAND_BYTES]) for at in starts)
            report += _FLUSH
        reports = any(ability.startswith(b"report-status") for ability in abilities)
        self._report = report if reports else None

    def page(self) -> tuple[int, Fields, bytes]:
        if self._report is None:
            return super().page()
        return 200, [(b"Content-Type", b"application/x-git-receive-pack-result")], self._report


def _packet(data: bytes) -> bytes:
    return b"%04x%b" % (len(data) + 4, data)


def commands(data: bytes) -> tuple[list[bytes], list[bytes]] | None:
    """The refs to be changed and the client's capabilities, or None if more must be read."""
    refs: list[bytes] = []
    abilities: list[bytes] = []
    at = 0
    while len(size := data[at : at + 4]) == 4:
        if size == _FLUSH:
            return refs, abilities
        if not _SIZE.fullmatch(size) or int(size, 16) <= 4:
            raise Refusal(400, "the push does not start with git's commands")
        line, at = data[at + 4 : at + int(size, 16)], at + int(size, 16)
        if at > len(data):
            break
        if command := _COMMAND.fullmatch(line):
            refs.append(command[1])
            abilities += (command[2] or b"").split()
        elif not _SHALLOW.fullmatch(line):
            raise Refusal(403, "the push is signed or malformed, so its branches are not known")
    return None


async def check(out: Outgoing, credential: Credential) -> None:
    """Only the commands are read. The pack that follows them streams."""
    if b"content-encoding" in out.request.names:
        raise Refusal(403, "the push is compressed, so its branches are not known")
    out.drop(b"content-encoding")
    while (found := await out.sandbox.turns.heavy(commands, out.start)) is None:
        if out.whole or len(out.start) > MAX_COMMAND_BYTES:
            raise Refusal(400, f"the push's commands do not end within {MAX_COMMAND_BYTES} bytes")
        await out.read(len(out.start) + 1)
    refs, abilities = found
    for ref in (each.decode(errors="replace") for each in refs):
        if reason := push_refusal(credential, ref):
            # git reads no reply until it has sent everything.
            with contextlib.suppress(OSError):
                while out.client.body.trailers is None:
                    await out.client.body.read()
            raise Rejection(refs, ref, reason, abilities)
