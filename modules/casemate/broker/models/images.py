"""An upper bound for the tokens that an input image costs."""

import base64
import binascii
import math
import struct

_PNG_HEADER = struct.Struct(">16sII")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
_ENCODED_HEADER_LENGTH = _PNG_HEADER.size * 4 // 3
_MAX_DATA_URL_PREFIX_LENGTH = 64
_PATCH_PIXELS = 32
# Above OpenAI's largest multiplier for a patch, and its and Google's cost for a small image.
_PATCH_TOKENS, _BASE_TOKENS = 3, 3000
# Anthropic scales every image down to under 5000 tokens. gpt-4o-mini bills up to 48,169.
_MAX_CLAUDE_TOKENS, _MAX_TOKENS = 8000, 50_000


def count_png_patches(encoded: str) -> int | None:
    """Return the size of a PNG in base64 or in a data URL, or None for any other image."""
    start = encoded.find(",", 0, _MAX_DATA_URL_PREFIX_LENGTH) + 1 if encoded[:5] == "data:" else 0
    try:
        header = base64.b64decode(encoded[start : start + _ENCODED_HEADER_LENGTH], validate=True)
        signature, width, height = _PNG_HEADER.unpack(header)
    except (binascii.Error, struct.error):
        return None
    patch_count = math.ceil(width / _PATCH_PIXELS) * math.ceil(height / _PATCH_PIXELS)
    return patch_count if signature == _PNG_SIGNATURE else None


def estimate_image_tokens(model_name: str, patch_count: int | None) -> int:
    highest = _MAX_CLAUDE_TOKENS if "claude" in model_name else _MAX_TOKENS
    if patch_count is None or "4o-mini" in model_name:
        return highest
    return min(_BASE_TOKENS + _PATCH_TOKENS * patch_count, highest)
