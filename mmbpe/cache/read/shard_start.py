"""How many records of a file lie before a shard that begins inside it.

The shard's job never read them, so they are counted in the file when someone asks.
"""

import json
import os
from collections import deque
from dataclasses import replace
from pathlib import Path

from mmbpe.cache.manifest import Manifest
from mmbpe.corpus.corpus import Corpus
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.errors import Error, warn
from mmbpe.runtime.integrity import Json

_UNLIMITED: Json = {"shard": None, "max_docs": None, "max_bytes": None, "split": "all"}


def records_before_shard(cache: Path, manifest: Manifest) -> int | None:
    """None, with a warning, if the file is no longer as it was."""
    start = (manifest.sources or {}).get("shard_start")
    if start is None:
        return 0
    if "records" in start:
        return int(start["records"])
    options = ReadOptions(
        **manifest.reading | {"whole_records": start["whole_records"]} | _UNLIMITED
    )
    if not options.columns and manifest.is_older and len(chosen := manifest.account.columns) == 1:
        options = replace(options, presumed_column=json.loads(chosen[0]))
    try:
        if not os.path.isfile(start["location"]):  # a look-up must not start a download
            raise Error(f"There is no local file {start['location']}.")
        corpus, records = Corpus(start["location"], None, options), 0
        if [list(source.version[:2]) for source in corpus.sources] != [start["version"]]:
            raise Error(f"{start['location']} has another size or time than it had.")
        for piece in corpus.pieces(None, None):
            if piece.start == start["byte"]:
                return records
            deque(read := PieceReader([piece], None), maxlen=0)
            records += read.accounts[0].get("records", 0) + read.accounts[0].get("skipped", 0)
        raise Error(f"{start['location']} is now divided at other places.")
    except Error as error:
        warn(
            f"{cache} is a shard that begins at byte {start['byte']:,} of its first input, and its "
            f"records there have no numbers unless that file is at hand, unchanged. {error}"
        )
        return None
