"""How many records of a file lie before a shard that begins inside it.

The shard's job never read them, so they are counted in the file when someone asks.
"""

import os
from pathlib import Path

from mmbpe.cache.manifest import Manifest
from mmbpe.corpus.listing.walk import list_sources
from mmbpe.corpus.planning.planner import pieces_of
from mmbpe.corpus.read_options import ReadOptions
from mmbpe.corpus.statistics import ReadStatistics
from mmbpe.errors import Error, warn


def records_before_shard(cache: Path, manifest: Manifest) -> int | None:
    """None, with a warning, if the file is no longer as it was."""
    start = (manifest.sources or {}).get("shard_start")
    if start is None:
        return 0
    if "records" in start:
        return int(start["records"])
    options = ReadOptions(**manifest.reading | {"whole_records": start["whole_records"]})
    try:
        if not os.path.isfile(start["location"]):  # a look-up must not start a download
            raise Error(f"There is no local file {start['location']}.")
        sources = list(list_sources([start["location"]], (), ReadStatistics()))
        if [list(source.version[:2]) for source in sources] != [start["version"]]:
            raise Error(f"{start['location']} has another size or time than it had.")
        read = ReadStatistics()
        for piece in pieces_of(sources[0], options, None):
            if piece.start == start["byte"]:
                return read.records + read.skipped
            for _ in piece.read(None, read):
                pass
        raise Error(f"{start['location']} is now divided at other places.")
    except Error as error:
        warn(
            f"{cache} is a shard that begins at byte {start['byte']:,} of its first input, and its "
            f"records there have no numbers unless that file is at hand, unchanged. {error}"
        )
        return None
