"""All that decides how a document becomes stored ids."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from mmbpe.chat.settings import ChatSettings
from mmbpe.errors import Error, UsageError
from mmbpe.runtime.integrity import json_checksum
from mmbpe.tokenizer.encoder import end_token
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import Tokenizer, allowed_tokens, model_of

_KEY_VERSION = 1  # not the format's: a cache keeps its name from release to release


@dataclass(frozen=True, kw_only=True)
class Encoding:
    model: Model
    fingerprint: str
    bos_id: int | None
    eos_id: int | None
    add_bos: bool
    add_eos: bool
    allow_special: bool | frozenset[str]
    compress: bool
    chat: ChatSettings | None

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        *,
        add_eos: bool,
        add_bos: bool,
        eos_token: str | None,
        allow_special: bool | Collection[str],
        compress: bool,
        chat: ChatSettings | None,
    ) -> "Encoding":
        try:
            eos_id = end_token(model_of(tokenizer), eos_token)
        except Error:
            if add_eos or eos_token is not None:
                raise
            eos_id = None
        if add_bos and tokenizer.bos_id is None:
            raise UsageError(
                "The tokenizer names no start token. Leave out --add-bos, or set bos_token in its "
                "tokenizer_config.json."
            )
        return cls(
            model=model_of(tokenizer),
            fingerprint=tokenizer.fingerprint,
            bos_id=tokenizer.bos_id if add_bos else None,
            eos_id=eos_id,
            add_bos=bool(add_bos),
            add_eos=bool(add_eos),
            allow_special=allowed_tokens(model_of(tokenizer), allow_special) or False,
            compress=bool(compress),
            chat=chat,
        )

    @property
    def allowed_json(self) -> bool | list[str]:
        allowed = self.allow_special
        return allowed if isinstance(allowed, bool) else sorted(allowed)

    @cached_property
    def checksum(self) -> str:
        tokens = [self.bos_id, self.eos_id, self.add_eos, self.allowed_json]
        chat = [self.chat.checksum] if self.chat else []
        return json_checksum([_KEY_VERSION, self.fingerprint, *tokens, self.compress, *chat])

    @property
    def key(self) -> str:
        return f"{self.fingerprint[:16]}-{self.checksum[:8]}"
