"""All that decides how a document becomes stored ids."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from mmbpe.chat.settings import ChatSettings
from mmbpe.errors import Error
from mmbpe.runtime.integrity import json_checksum
from mmbpe.tokenizer.encoder import end_token, start_token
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
    is_settled: bool  # whether `allow_special` was chosen. It changes no id, and no name
    compress: bool
    chat: ChatSettings | None

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        *,
        add_eos: bool,
        add_bos: bool | None,
        eos_token: str | None,
        allow_special: bool | Collection[str] | None,
        compress: bool,
        chat: ChatSettings | None,
    ) -> "Encoding":
        try:
            eos_id = end_token(model_of(tokenizer), eos_token)
        except Error:
            if add_eos or eos_token is not None:
                raise
            eos_id = None
        bos_id = start_token(model_of(tokenizer), add_bos)
        allowed = False if allow_special is None else allow_special
        return cls(
            model=model_of(tokenizer),
            fingerprint=tokenizer.fingerprint,
            bos_id=bos_id,
            eos_id=eos_id,
            add_bos=bos_id is not None,
            add_eos=bool(add_eos),
            allow_special=allowed_tokens(model_of(tokenizer), allowed) or False,
            is_settled=allow_special is not None,
            compress=bool(compress),
            chat=chat,
        )

    @property
    def added_ids(self) -> tuple[int | None, int | None]:
        """What goes before each document, and what after."""
        return self.bos_id, self.eos_id if self.add_eos else None

    @cached_property
    def may_double(self) -> bool:
        """Whether a document can begin or end with an added id before it is added."""
        bos, eos = self.added_ids
        allowed, special = self.allow_special, self.model.special_ids
        barred = () if allowed is True else special.keys() - (allowed or frozenset())
        never = {special[name] for name in barred} - {self.model.unknown_id}
        return bool({bos, eos} - {None, *never}) or (bos == eos and bos is not None)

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
