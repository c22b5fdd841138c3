"""What `mmbpe info` and `mmbpe verify` say of a cache."""

from functools import partial
from pathlib import Path

from mmbpe.cache.cache_layout import FORMAT, MANIFEST, OWN_SEGMENTS, TOKEN_LENGTHS
from mmbpe.cache.manifest import Manifest
from mmbpe.errors import Error
from mmbpe.runtime.files import StrPath, user_path
from mmbpe.runtime.integrity import Damaged, Json, faults_of


def is_cache(path: StrPath) -> bool:
    """Whether `path` is a cache, sound or damaged."""
    folder = user_path(path)
    try:
        return (folder / TOKEN_LENGTHS).is_file() or FORMAT.is_named_in(folder / MANIFEST)
    except OSError:
        return False


def is_portable(cache: Path) -> bool:
    """Whether a cache, sound or damaged, is an export that holds its own segments."""
    return (cache / OWN_SEGMENTS).is_dir()


def describe_cache(path: StrPath) -> Json:
    cache = user_path(path).resolve()
    manifest = Manifest.read(cache)
    for segment in manifest.segments:
        FORMAT.check_file(segment.path_in(manifest.segment_folder(cache)), segment.size)
    shard, special = manifest.shard, manifest.special_tokens or {}
    return {
        "documents": manifest.documents,
        "tokens": manifest.tokens,
        "dtype": manifest.dtype.name,
        "bytes": manifest.account.bytes,
        "skipped": manifest.account.skipped,
        **manifest.account.describe(),
        "dropped_bytes": manifest.dropped_bytes,
        "inputs": manifest.inputs,
        "shard": shard and [shard["index"], shard["count"]],
        "tokenizer": manifest.tokenizer,
        "fingerprint": manifest.fingerprint,
        "vocab_size": manifest.vocab_size,
        "eos_id": manifest.eos_id,
        "bos_id": manifest.bos_id,
        "add_eos": manifest.add_eos,
        "add_bos": manifest.add_bos,
        "allow_special": manifest.allow_special,
        "special_tokens": special.get("counts"),
        "documents_with_special": special.get("documents"),
        "loss_mask": manifest.has_mask,
        "chat": manifest.chat,
        "compressed": manifest.compressed,
        "segments": len(manifest.segments),
        "disk_bytes": sum(segment.size for segment in manifest.segments),
        "reading": manifest.reading,
    }


def verify_cache(path: StrPath) -> list[Error]:
    """Read every file of a cache, and return an error for each that is damaged."""
    cache = user_path(path).resolve()
    try:
        manifest = Manifest.read(cache)
    except Damaged as damage:
        return [damage]
    folder = manifest.segment_folder(cache)
    checks = [
        partial(manifest.verify_token_lengths, cache),
        partial(manifest.verify_sources, cache),
    ]
    return faults_of(checks + [partial(segment.verify, folder) for segment in manifest.segments])
