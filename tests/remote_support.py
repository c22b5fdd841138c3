"""Copies what mmbpe wrote on the disk to one of the places of tests/corpus/sources/remote."""

import random

import mmbpe
from mmbpe.cache.export.token_files import export_cache


def documents(count, most_words=120, seed=0):
    rng = random.Random(seed)
    words = [f"w{number}" for number in range(1000)]
    return [
        {"text": " ".join(rng.choices(words, k=rng.randrange(most_words))), "score": number % 7}
        for number in range(count)
    ]


def upload(folder, place):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        place.put(path.relative_to(folder.parent).as_posix(), path.read_bytes())
    return f"{place.address}/{folder.name}"


def uploaded(cache, place, scratch, name="cache"):
    export_cache(cache, "mmbpe", scratch / name)
    return mmbpe.TokenCache.open(upload(scratch / name, place), storage_options=place.options)
