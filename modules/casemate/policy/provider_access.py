"""What a model provider may run or fetch for a sandbox."""

import re
from collections.abc import Iterable

from casemate.policy.hosts import canonical_host
from casemate.policy.problems import Invalid

# These change nothing outside the provider, so a read-only sandbox keeps them.
READ_ONLY_TOOLS = frozenset(
    {
        *("advisor", "clock", "enterprise_web_search", "file_search", "google_maps"),
        *("google_search", "nova_grounding", "tool_search", "url_context", "video_read"),
        *("web_fetch", "web_search"),
    }
)
# These are known to contact no address that the sandbox chooses, except one in the call itself.
_CONFINED_TOOLS = frozenset(
    {"advisor", "clock", "file_search", "image_generation", "mcp", "tool_search", "video_read"}
)
_TOOL_VERSION = re.compile(r"(_tool_bm25|_tool_regex|_preview)?(_[0-9]{4}_?[0-9]{2}_?[0-9]{2})?$")
# Stricter than any URL parser, so that the provider cannot read another host in it.
_URL = re.compile(
    r"(?i)(https?|gs|s3)://([a-z0-9._-]{1,253})(?::[0-9]{1,5})?(?:[/?#][^\x00-\x1f]*)?"
)
_BUCKET_DOMAINS = {"gs": ".storage.googleapis.com", "s3": ".s3.amazonaws.com"}


def normalize_tool_name(name: str) -> str:
    """Return the name that all versions of a tool share."""
    return _TOOL_VERSION.sub("", name[:100].lower(), count=1)


def select_unconfined_tools(names: Iterable[str]) -> list[str]:
    """Return the tools through which the provider may contact any host."""
    return sorted(set(names) - _CONFINED_TOOLS)


def parse_fetch_host(url: str) -> str | None:
    """Return the canonical host of `url`, or None unless it is a plain URL with a host name."""
    if not (parts := _URL.fullmatch(url)):
        return None
    try:
        return canonical_host(parts[2] + _BUCKET_DOMAINS.get(parts[1].lower(), ""))
    except Invalid:
        return None
