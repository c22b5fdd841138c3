"""A tar, in one pass and in its own order. Each member goes to the reader that a file would."""

from collections.abc import Iterator
from contextlib import closing

from mmbpe.corpus.archives.tar_members import Forwards, MemberBytes, TarMember, headers_in
from mmbpe.corpus.batch import BATCH_BYTES, Batch, CutFinder, batch_of, size_of
from mmbpe.corpus.listing.data_files import is_side_file
from mmbpe.corpus.listing.file_types import compression_of, kind_of
from mmbpe.corpus.reading import reading as layout
from mmbpe.corpus.reading.claims import ARROW_BYTES
from mmbpe.corpus.reading.compression import ORDINARY_WINDOW
from mmbpe.corpus.reading.pipeline import reader_of
from mmbpe.corpus.reading.reading import Reading
from mmbpe.corpus.reading.recipe import Recipe, Span, member_options, recipe_for
from mmbpe.corpus.reading.small_files import SMALL_FILE_BYTES, is_one_document, takes_text_as_it_is
from mmbpe.corpus.statistics import ReadStatistics, no_usable_record
from mmbpe.errors import Error

_DEEPEST = 2
_MOST_PLAIN_FILES = BATCH_BYTES // SMALL_FILE_BYTES


def read(reading: Reading, inflated: Iterator[bytes] | None = None) -> Iterator[Batch]:
    options = member_options(reading.recipe)
    plain: list[bytes] = []  # the latest members, if each is one document as it stands
    for member in _members(reading, reading.inflated_blocks() if inflated is None else inflated):
        recipe, data = recipe_for(member, options), member.content.whole
        is_small = member.size <= SMALL_FILE_BYTES and takes_text_as_it_is(recipe)
        if data and is_small and is_one_document(data, recipe):
            plain.append(data)
            if len(plain) == _MOST_PLAIN_FILES:
                yield batch_of(plain)
                plain = []
            continue
        if plain:
            yield batch_of(plain)
            plain = []
        yield from _documents_of(member, recipe, reading)
    if plain:
        yield batch_of(plain)


def _members(reading: Reading, blocks: Iterator[bytes]) -> Iterator[TarMember]:
    source = reading.source
    depth = source.depth + 1 if isinstance(source, TarMember) else 1
    if depth > _DEEPEST:
        raise Error(f"{source.name} is a tar inside two others, and one is the limit. Unpack them.")
    is_last = reading.end in (None, source.size)
    for header, archive in headers_in(Forwards(blocks), source.name, must_end=is_last):
        if header.isdir():
            continue
        parts = [part for part in header.name.split("/") if part not in ("", ".", "..")]
        name = "/".join([source.name, *parts])
        found = kind_of(name).type
        is_other = found and found.is_unreadable and found.role != "dump" and found.name != "tar"
        if is_other or not header.isreg() or any(map(is_side_file, parts)):
            reading.statistics.pass_over(name)
            continue
        with closing(MemberBytes(name, header, archive)) as content:
            yield TarMember(
                name=name, location=name, size=header.size, content=content, depth=depth
            )


def _documents_of(member: TarMember, recipe: Recipe, outer: Reading) -> Iterator[Batch]:
    inner = Reading(member, 0, member.size, recipe, claims=outer.claims.nested())
    if recipe.compression and outer.recipe.compression:
        inner.claims.claim("second window", ORDINARY_WINDOW, f"for inflating {member.name}")
    if recipe.format in ("parquet", "arrow"):
        inner.claims.claim("pyarrow", ARROW_BYTES, f"for reading {member.name}")
    found, is_empty, first_bad = inner.statistics, True, None

    def hand_on() -> None:
        """As it comes, since records are numbered by it, and a spool takes it away part by part."""
        nonlocal first_bad
        first_bad = first_bad or min(found.bad_records, default=None)
        outer.statistics.add(found)
        vars(found).update(vars(ReadStatistics()))

    for batch in reader_of(recipe.format).read(inner):
        is_empty &= not size_of(batch)
        hand_on()
        yield batch
        del batch  # a long record must not be held while the next is read
    hand_on()
    if is_empty and inner.recipe.format not in ("text", "tar"):
        raise no_usable_record(member.name, first_bad)


def plan(reading: Reading, _cutter: CutFinder | None) -> Iterator[Span]:
    """One that is not compressed is divided between its members."""
    size, start = reading.source.size, 0
    if not compression_of(reading.head()):
        with reading.open() as file:
            for header, _ in headers_in(file, reading.source.name, must_end=True):
                if header.offset - start >= layout.PIECE_BYTES:
                    yield reading.span(start, header.offset, reading.recipe)
                    start = header.offset
    yield reading.span(start, size, reading.recipe)
