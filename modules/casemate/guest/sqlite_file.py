"""Serializes a SQLite database of one small table, since the agent's Python has no sqlite3.

See "Database File Format" in SQLite's documentation.
"""

import struct
from collections.abc import Sequence

Value = bytes | str | int | None

# The schema must fit in the first page, and the rows in the second.
PAGE_SIZE = 8192
_LEAF_TABLE_PAGE, _TABLE_PAGE_NUMBER, _UTF8 = 0x0D, 2, 1
# A larger record would need an overflow page.
_MAX_RECORD_SIZE = PAGE_SIZE - 35
_FILE_HEADER = struct.pack(
    ">16sH6BII8xII8xI32xI4x",
    *(b"SQLite format 3\0", PAGE_SIZE, 1, 1, 0, 64, 32, 32),
    # Change counter, page count, schema cookie, schema format, encoding, counter of that count.
    *(1, _TABLE_PAGE_NUMBER, 1, 4, _UTF8, 1),
)


def _encode_varint(number: int) -> bytes:
    groups = [number & 0x7F]
    while number := number >> 7:
        groups.append(number & 0x7F | 0x80)
    return bytes(reversed(groups))


def _encode_value(value: Value) -> tuple[int, bytes]:
    """Return the serial type and the content."""
    if value is None:
        return 0, b""
    if isinstance(value, int):
        return 6, value.to_bytes(8, signed=True)
    content = value.encode() if isinstance(value, str) else value
    return 2 * len(content) + 12 + isinstance(value, str), content


def _encode_record(row: Sequence[Value]) -> bytes:
    encoded = list(map(_encode_value, row))
    serial_types = b"".join(_encode_varint(serial_type) for serial_type, _ in encoded)
    # The header's size includes its own varint.
    header_size = len(serial_types) + (1 if len(serial_types) < 0x7F else 2)
    return _encode_varint(header_size) + serial_types + b"".join(data for _, data in encoded)


def _build_page(rows: Sequence[Sequence[Value]], prefix: bytes = b"") -> bytes:
    cells, pointers = b"", b""
    for row_id, record in enumerate(map(_encode_record, rows), 1):
        cells = _encode_varint(len(record)) + _encode_varint(row_id) + record + cells
        if len(record) > _MAX_RECORD_SIZE or len(prefix) + 8 + 2 * row_id + len(cells) > PAGE_SIZE:
            raise ValueError(f"the rows exceed PAGE_SIZE={PAGE_SIZE}")
        pointers += (PAGE_SIZE - len(cells)).to_bytes(2)
    header = struct.pack(">BHHHB", _LEAF_TABLE_PAGE, 0, len(rows), PAGE_SIZE - len(cells), 0)
    return (prefix + header + pointers).ljust(PAGE_SIZE - len(cells), b"\0") + cells


def build_database(table: str, columns: Sequence[str], rows: Sequence[Sequence[Value]]) -> bytes:
    statement = f"CREATE TABLE {table} ({', '.join(columns)})"
    schema = [("table", table, table, _TABLE_PAGE_NUMBER, statement)]
    return _build_page(schema, _FILE_HEADER) + _build_page(rows)
