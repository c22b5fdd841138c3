"""`mmbpe info` and `mmbpe verify` for a tokenizer."""

from pathlib import Path

from mmbpe.errors import Error
from mmbpe.runtime.files import StrPath
from mmbpe.runtime.integrity import Json
from mmbpe.tokenizer.folder import check_listed_file, read_record
from mmbpe.tokenizer.tokenizer import Tokenizer


def describe_tokenizer(tokenizer: Tokenizer) -> Json:
    model = tokenizer._model
    roles = {f"{role}_token": model.role_id(role) for role in ("eos", "bos", "pad")}
    return {
        "vocab_size": model.vocab_size,
        "fingerprint": model.fingerprint,
        "unit": model.unit,
        "merges": len(model.merges),
        "byte_coverage": model.byte_coverage,
        "splitting": model.rules.describe(),
        "special_tokens": len(model.special_ids),
        "added_tokens": len(model.added_ids) - len(model.special_ids),
        **{role: None if id_ is None else model.names[id_] for role, id_ in roles.items()},
    }


def verify_tokenizer(folder: StrPath) -> list[Error]:
    """An error for each file that is not as it was saved.

    Another tool's tokenizer has no checksums, so all that can be checked is that it loads.
    """
    path = Path(folder)
    try:
        record = read_record(path) if path.is_dir() else None
        if record is None:
            Tokenizer.load(path)
            return []
    except Error as error:
        return [error]
    errors = []
    for name in record["files"]:
        try:
            check_listed_file(path, record, name)
        except Error as error:
            errors.append(error)
    return errors
