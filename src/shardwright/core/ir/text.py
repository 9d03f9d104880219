"""Users' text inside a printed program."""


def string_literal(text: str) -> str:
    r"""`text` in quotes, as MLIR escapes it.

    >>> print(string_literal('a "b"'))
    "a \22b\22"
    """
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return '"' + "".join(map(_escaped, text.encode(errors="replace"))) + '"'


def _escaped(byte: int) -> str:
    is_plain = 32 <= byte < 127 and byte not in b'"\\'
    return chr(byte) if is_plain else f"\\{byte:02X}"
