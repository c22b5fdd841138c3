"""`mmbpe info` and `mmbpe verify` for a tokenizer."""

from mmbpe.corpus.sources.remote.addresses import is_remote
from mmbpe.errors import Error
from mmbpe.pretokenize.rules import in_words
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.conventions import frame
from mmbpe.tokenizer.formats.folder import check_listed_file, read_record
from mmbpe.tokenizer.formats.remote import fetched, readdressed
from mmbpe.tokenizer.segmenters import Bpe
from mmbpe.tokenizer.tokenizer import Tokenizer

_NO_LIMIT = 10**20  # transformers writes a larger length for none


def describe_tokenizer(tokenizer: Tokenizer) -> Json:
    model = tokenizer._model
    conventions = model.conventions
    length = conventions.settings.get("model_max_length")
    return {
        "vocab_size": model.vocab_size,
        "fingerprint": model.fingerprint,
        "unit": model.unit,
        "algorithm": model.segmenter.name,
        **({"merges": len(model.segmenter.merges)} if isinstance(model.segmenter, Bpe) else {}),
        "byte_coverage": model.byte_coverage,
        "splitting": in_words(model.rules),
        **model.rules.token_lists(),
        **dict.fromkeys(["eos_token", "bos_token", "pad_token"]),
        **model.roles,
        "post_processor": _post_processor_in_words(conventions.post_processor),
        "chat_templates": list(conventions.chat_templates),
        "max_length": length if length and length < _NO_LIMIT else None,
        "padding_side": conventions.settings.get("padding_side"),
    }


def _post_processor_in_words(processor: Json | None) -> str | None:
    try:
        before, after = frame(processor)
    except Error:
        return "not applied by mmbpe"
    return " ".join([*before, "TEXT", *after]) if before or after else None


def verify_tokenizer(folder: StrPath) -> list[Error]:
    """An error for each file that is not as it was saved.

    Another tool's tokenizer has no checksums, so all that can be checked is that it loads.
    """
    if is_remote(folder):
        with fetched(folder, None) as copy:
            return [readdressed(error, copy, folder) for error in verify_tokenizer(copy)]
    path = user_path(folder)
    try:
        home = path if path.is_dir() else path.parent
        record = read_record(home)
        if record is None or (path != home and path.name not in record["files"]):
            Tokenizer.load(path)
            return []
    except Error as error:
        return [error]
    errors = []
    for name in record["files"]:
        try:
            check_listed_file(home, record, name)
        except Error as error:
            errors.append(error)
    return errors
