"""Joins the texts of tokens."""

from typing import final

from librt.strings import BytesWriter
from mypy_extensions import i64


@final
class TokenJoiner:
    def __init__(self, tokens: list[bytes | None], mark: bytes, is_prefixed: bool) -> None:
        """`tokens` are by id. `mark`, if any, stands for a space."""
        self.tokens = tokens
        self.mark = mark
        self.is_prefixed = is_prefixed

    def data(self, ids: list[int], is_start: bool) -> bytes:
        """Raises TypeError, OverflowError or LookupError for what is not the id of a token."""
        tokens = self.tokens
        size: i64 = len(tokens)
        writer = BytesWriter()
        for item in ids:
            id_ = i64(item)
            if id_ < 0 or id_ >= size:
                raise LookupError
            token = tokens[id_]
            if token is None:
                raise LookupError
            writer.write(token)
        data = writer.getvalue()
        if len(self.mark):
            data = data.replace(self.mark, b" ")
        return data[1:] if is_start and self.is_prefixed and data.startswith(b" ") else data

    def text(self, ids: list[int]) -> str:
        return self.data(ids, True).decode("utf-8", "replace")
