"""`mmbpe.id_map`: the tokens of one tokenizer in the ids of another."""

import re

import numpy as np

from mmbpe.errors import warn
from mmbpe.keywords import keywords_checked
from mmbpe.pretokenize.splitter import Words
from mmbpe.runtime.sizes import MIB, counted
from mmbpe.tokenizer.decoder import Decoder, space_mark
from mmbpe.tokenizer.encoder import BatchEncoder
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer import TokenizerSource, as_tokenizer, model_of

_STRAY_BYTE = re.compile("([\udc80-\udcff])")  # as `surrogateescape` writes one


@keywords_checked
def id_map(old: TokenizerSource, new: TokenizerSource) -> list[list[int]]:
    """For each id of `new`, the ids of `old` that spell it.

    A token that both have gives its one old id. Any other is cut by `old` as a single word, with
    no splitting, normalizing or prefix, even if it is only a part of a character. An id that is
    not in use gives [].

    >>> store = mmbpe.ingest(texts=[" мир"], output="russian.store", template=gpt2)
    >>> extended = mmbpe.train(store, extend=gpt2, add_tokens=3)
    >>> old_ids = mmbpe.id_map(gpt2, extended)
    >>> old_ids[995], old_ids[extended.token_to_id(" мир")]
    ([995], [12466, 120, 18849, 21169])
    """
    source, model = (model_of(as_tokenizer(each, for_ids=False)) for each in (old, new))
    speller, added, old_added = _Speller(source), set(model.added_ids), set(source.added_ids)
    old_decoder, decoder = Decoder(source), Decoder(model)
    ids: list[list[int]] = []
    for id_, name in enumerate(model.names):
        text, namesake = decoder.token(id_), source.ids.get(name or "")
        if namesake is not None and (
            old_decoder.token(namesake) == text or (id_ in added and namesake in old_added)
        ):
            ids.append([namesake])
        else:
            ids.append(speller.ids_of(text))
    if speller.incomplete:
        tokens = counted(speller.incomplete, "token")
        warn(
            f"The old tokenizer has no token for some bytes of {tokens}. Those bytes map to its "
            "unknown token, or to nothing if it has none."
        )
    return ids


class _Speller:
    def __init__(self, model: Model) -> None:
        self._model, self._encoder = model, BatchEncoder(model, MIB)
        marking = space_mark(model.rules)
        self._space = (marking.mark if marking else " ").encode()
        self._whole = {text: id_ for id_, text in enumerate(model.spellings()) if text}
        self.incomplete = 0  # texts so far

    def ids_of(self, text: bytes) -> list[int]:
        word = text.replace(b" ", self._space)
        if word in self._whole:  # merges need not lead to it
            return [self._whole[word]]
        dropped, is_short, ids = self._encoder.dropped, False, []
        if self._model.unit == "byte":
            ids = self._encode(word)
        else:
            parts = _STRAY_BYTE.split(word.decode(errors="surrogateescape"))
            for place, part in enumerate(parts):
                if place % 2 == 0:
                    ids += self._encode(part.encode())
                elif (id_ := self._model.byte_ids[ord(part) - 0xDC00]) >= 0:
                    ids.append(id_)
                else:
                    is_short = True
                    ids += [] if self._model.unknown_id is None else [self._model.unknown_id]
        self.incomplete += is_short or self._encoder.dropped > dropped
        return ids

    def _encode(self, word: bytes) -> list[int]:
        bounds, no_runs = np.array([0, len(word)], np.int32), np.zeros(0, np.int32)
        words = Words(word, bounds, no_runs, no_runs, no_runs)
        return list(self._encoder.encode_words(words)[0].tolist()) if word else []
