"""Keeps text from users and guests from acting on a terminal."""


def printable(text: str) -> str:
    """Spell out control and direction characters, so that `text` is one inert line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def get_last_line(output: str) -> str:
    """The last line of a failed program's `output`, which names the cause even in a traceback."""
    return output.strip().rpartition("\n")[2] or "it printed nothing"
