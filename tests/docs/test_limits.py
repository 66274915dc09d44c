import re

import pytest

from casemate.api import filesystem, guests, interpreter, ports, relay, saving, transfers
from casemate.broker import caps
from casemate.guest import file_calls, watch, wire
from casemate.local import lifecycle
from casemate.policy import document, fields, paths, reader
from casemate.runtime.config import HostConfig
from casemate.supervisor.saving import MAX_SAVED
from tests.rigs.docs import ROOT

# The start of a row, and the first figures in it.
FIGURES = {
    "sandboxes, warm": [HostConfig.model_fields["max_sandboxes"].default],
    "paused sandboxes": [MAX_SAVED],
    "local hosts": [lifecycle.MAX_HOSTS],
    "a request other": [wire.MAX_FRAME >> 20],
    "open calls": [guests.MAX_LINKS],
    "forks": [saving.MAX_FORKS],
    "entries": [filesystem.MAX_ITEMS, transfers.MAX_FILES],
    "polled watchers": [file_calls.MAX_WATCHERS, watch.MAX_PENDING],
    "one result of a cell": [interpreter.MAX_LINE >> 20],
    "a request line": [relay.MAX_HEADER_BYTES >> 10],
    "a guest's silence": [guests.REPLY_SECONDS, guests.STALL_SECONDS, ports.HEAD_SECONDS],
    "Names": [caps.NAMES],
    "Open connections": [caps.CONNECTIONS],
    "Open HTTP/2": [caps.ALL_STREAMS, caps.STREAMS],
    "Bodies": [caps.HELD_BYTES >> 20],
    "New connections": caps.ACCEPTS,
    "DNS queries": caps.QUERIES,
    "Certificates": caps.CERTIFICATES,
    "Records of denials": [*caps.DENIALS, caps.FLOOD_DELAY, caps.SUMMARY_TIME],
    "Other records": [caps.LOG_BYTES.per_second // 1024],
    "The broker's time": [caps.QUANTUM * 1000],
    "A message's head": [caps.HEAD_BYTES >> 10, caps.FIELDS, caps.HEAD_TIME],
    "An idle": [caps.IDLE_TIME / 60],
    "a file": [document.MAX_FILE >> 20, reader.MAX_DEPTH, reader.MAX_VALUES, reader.MAX_ALIASED],
    "one value": [fields.MAX_TEXT],
    "a path glob": [paths.MAX_GLOB, paths.MAX_GLOB_SEGMENTS],
}


@pytest.mark.parametrize("start", FIGURES)
def test_the_page_has_the_codes_figures(start):
    lines = (ROOT / "docs/limits.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {start}"))
    found = re.findall(r"\d+(?:\.\d+)?", row.split("|", 2)[2].replace(",", ""))
    assert [float(figure) for figure in found[: len(FIGURES[start])]] == list(FIGURES[start])
