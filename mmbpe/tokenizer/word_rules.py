"""The words to train on, for a tokenizer whose rules cut none."""

import re
from dataclasses import replace

import numpy as np

from mmbpe.pretokenize.regex.pattern import compiled
from mmbpe.pretokenize.rules import Split, SplitRules
from mmbpe.pretokenize.splitter import Splitter
from mmbpe.tokenizer.decoder import space_mark
from mmbpe.tokenizer.model import Model

_MOST_SPANNING = 0.01  # of the tokens. Gemma has one that spans words.


def rules_for_training(model: Model) -> SplitRules:
    """The model's rules, and a cut before each word if only its vocabulary keeps words apart.

    So it is with Llama 2: SentencePiece cut words while training, and needs no cut to encode.
    """
    rules, probe = model.rules, b"ab cd"
    # A search for all the added tokens may take more memory than the job has yet been granted.
    short = (token for token in rules.added_tokens if len(token.content) <= len(probe))
    splitter = Splitter(rules.with_tokens(short))
    if len(splitter.split(probe, np.array([0, len(probe)], np.int32)).bounds) > 2:
        return rules
    mark = marking.mark if (marking := space_mark(rules)) else " "
    texts = (token.decode(errors="replace") for token in model.spellings())
    spanning = sum(mark in text.lstrip(mark) for text in texts)
    if spanning > _MOST_SPANNING * model.vocab_size:
        return rules
    return replace(rules, steps=(*rules.steps, cut_between_words(mark)))


def cut_between_words(mark: str) -> Split:
    """Before the `mark` that stands for each word's space, and around other whitespace."""
    space = mark if mark == " " else re.escape(mark)
    letter = rf"[^{space}\s]"
    words = compiled(rf"{space}?{letter}+|{space}+(?!{letter})|{space}+|\s+")
    return Split(words.portable)
