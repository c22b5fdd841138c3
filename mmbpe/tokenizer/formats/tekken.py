"""Mistral's tekken.json: tiktoken's ranks, with a pattern, after a block of special tokens."""

from base64 import b64decode

from mmbpe.pretokenize.rules import SplitRules
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.formats.json_stream import JsonStream
from mmbpe.tokenizer.formats.named_vocabulary import Malformed
from mmbpe.tokenizer.formats.tiktoken_file import model_from_ranks
from mmbpe.tokenizer.model import Model

FILE_NAME = "tekken.json"

_MOST_SPECIAL_TOKENS = 1 << 16
# Files up to version 7 list none, and mistral-common knows these.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def read_vocab(stream: JsonStream) -> list[bytes]:
    """The tokens by rank."""
    tokens: list[bytes] = []
    for entries in stream.slices():
        for entry in entries:
            if entry["rank"] != len(tokens):
                raise Malformed(f"the rank {entry['rank']} is out of order")
            tokens.append(b64decode(entry["token_bytes"], validate=True))
    return tokens


def model_from_tekken(document: Json) -> Model:
    """Call it within `reading(path)`, with the `vocab` that `read_vocab` gave."""
    config = document["config"]
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    listed = [entry["token_str"] for entry in document.get("special_tokens") or ()]
    special = listed or list(_EARLY_SPECIAL_TOKENS)
    ranks = {token: id_ for id_, token in enumerate(document["vocab"][: size - first], first)}
    if not len(set(special)) == len(special) <= first <= _MOST_SPECIAL_TOKENS:
        raise Malformed("its special tokens do not agree with its config")
    if first + len(ranks) != size:
        raise Malformed("its vocabulary does not agree with its config")
    special += (f"<SPECIAL_{id_}>" for id_ in range(len(special), first))
    rules = SplitRules.from_pattern(config["pattern"], special)
    return model_from_ranks(ranks, rules, first_added_id=0)
