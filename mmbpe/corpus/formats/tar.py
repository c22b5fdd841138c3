"""A tar, in one pass and in its own order. Its first members tell what kind of folder it holds.

Each member goes to the format that a file would, unless they are WebDataset samples.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby

from mmbpe.corpus.account import SPLIT, Unusable
from mmbpe.corpus.batch import BATCH_BYTES, Batch
from mmbpe.corpus.context import ReadContext, Span, pass_over_type
from mmbpe.corpus.cutting import CutFinder
from mmbpe.corpus.data_files import SIDE_FILE, is_side_file
from mmbpe.corpus.formats import format as contract
from mmbpe.corpus.formats.format import Format, format_named
from mmbpe.corpus.formats.json import parsed
from mmbpe.corpus.formats.registry import FORMATS, compression_of, kind_of
from mmbpe.corpus.formats.text import gathered, is_one_document, is_small_text
from mmbpe.corpus.layout import (
    DATASET,
    FIRST_NAMES,
    HELD_OUT,
    LOOSE,
    REPOSITORY,
    SAMPLES,
    TRAIN,
    Layout,
    has_records,
    is_among,
    mixed_splits,
    sample_fields,
    sample_key,
    split_of,
)
from mmbpe.corpus.memory import Held
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.recipe import Position, Recipe, parsing_for, recipe_for
from mmbpe.corpus.records import Records, record_batches, surveyed
from mmbpe.corpus.sources.decoding import MARK_INVALID, ORDINARY_WINDOW
from mmbpe.corpus.sources.source import Source
from mmbpe.corpus.sources.tar import Forwards, MemberBytes, TarMember, headers_in, path_of
from mmbpe.corpus.text_column import note_columns
from mmbpe.errors import Error

_DEEPEST = 2
_MOST_BYTES_AHEAD = 4 * BATCH_BYTES  # of the members that are held to tell its kind
_FIELD_COPIES = 10  # a str takes up to four bytes a character, and is joined and encoded
_SAMPLE_TEXT = "txt"


class Tar(Format):
    def read(self, context: ReadContext) -> Iterator[Batch]:
        return self.read_blocks(context, context.inflated_blocks())

    def read_blocks(self, context: ReadContext, blocks: Iterator[bytes]) -> Iterator[Batch]:
        members = _members(context, blocks)
        if not context.parsing.layout:
            members = _laid_out(context, members)
        if context.parsing.layout == SAMPLES:
            return record_batches(context, _samples(context, members), "sample")
        return gathered(_files(context, _taken(context, members)))

    def split(self, context: ReadContext, cutter: CutFinder | None) -> Iterator[Span]:
        """One that is not compressed is divided between its members, or its samples."""
        start, latest = 0, None
        if not compression_of(context.head()):
            members = _laid_out(context, _members(context, context.inflated_blocks()))
            if context.parsing.layout == SAMPLES:
                _samples(context, members)
            watch = _SplitWatch(context)
            with context.open() as file:
                for header, _ in headers_in(file, context.name, must_end=True):
                    path = path_of(header)
                    key = sample_key(path)[0] if context.parsing.layout == SAMPLES else object()
                    if header.isreg() and not _reason_against(path):
                        watch.see(path)
                    if header.offset - start >= contract.PIECE_BYTES and key != latest:
                        yield context.span(start, header.offset)
                        start = header.offset
                    latest = key
        yield context.span(start)


def holds_samples(tar: Source, options: ReadOptions) -> bool:
    if tar.is_stream:
        return False
    context = ReadContext(tar, 0, None, *recipe_for(tar, options))
    try:
        _laid_out(context, _members(context, context.inflated_blocks()))
    except Error:  # whoever reads it says so, after the work before it
        return False
    return context.parsing.layout == SAMPLES


def _members(context: ReadContext, blocks: Iterator[bytes]) -> Iterator[TarMember]:
    source = context.source
    depth = source.depth + 1 if isinstance(source, TarMember) else 1
    if depth > _DEEPEST:
        raise Error(f"{source.name} is a tar inside two others, and one is the limit. Unpack them.")
    is_last = context.end in (None, source.size)
    for header, archive in headers_in(Forwards(blocks), source.name, must_end=is_last):
        name = f"{source.name}/{(path := path_of(header))}"
        member = TarMember(
            name=name, location=name, path=path, size=header.size, content=None, depth=depth
        )
        if header.isreg() and not _reason_against(path):
            with closing(MemberBytes(name, header, archive)) as content:
                vars(member)["content"] = content  # `replace` would take as long as all the rest
                yield member
        elif not header.isdir():
            yield member


def _reason_against(path: str) -> str | None:
    if any(map(is_side_file, path.split("/"))):
        return SIDE_FILE
    kind = kind_of(path)
    return "not text" if kind.is_unreadable and not kind.is_tar else None


def _laid_out(context: ReadContext, members: Iterator[TarMember]) -> Iterator[TarMember]:
    """`members` again, once the first of them have set the context's layout."""
    parsing, first, held, is_all = context.parsing, [], 0, True
    wants_records = parsing.columns or parsing.records or parsing.values or parsing.group_by
    layout = Layout(context.name, ("all",), "records" if wants_records else None)
    for member in members:
        first.append(member)
        if _reason_against(member.path) != SIDE_FILE:
            layout.see(member.path, member.size)
        held += member.size * bool(member.content)
        is_passing = member.content and member.content.whole is None
        if is_passing or held > _MOST_BYTES_AHEAD or len(first) >= FIRST_NAMES:
            is_all = False
            break
    layout.decide()
    kind = layout.kind if layout.kind in (REPOSITORY, DATASET) else LOOSE
    if sample_fields(layout.first_names, is_all=is_all):
        kind = SAMPLES
    context.parsing = parsing._replace(layout=LOOSE if parsing.member_format else kind)
    return chain(first, members)


class _SplitWatch:
    """One pass cannot know that every file is in a split, so by default it stops at a second."""

    def __init__(self, context: ReadContext) -> None:
        self._context = context
        self._seen: set[str | None] = set()

    def see(self, path: str) -> str | None:
        """The reason for passing the file over, if there is one."""
        context, seen, asked = self._context, self._seen, self._context.parsing.splits
        if "all" in asked or context.parsing.layout == REPOSITORY:
            return None
        if not asked and None in seen and not has_records(path):
            return None
        split = split_of(path)
        if HELD_OUT in asked:
            return SPLIT + split if split and TRAIN in split else None
        if asked:
            is_asked = any(is_among(each, [split or TRAIN]) for each in asked)
            return None if is_asked else SPLIT + (split or TRAIN)
        if split not in seen and (split or kind_of(path).format):
            seen.add(split)
            if len(seen) > 1 and None not in seen:
                splits = " and ".join(sorted(map(str, seen)))
                raise Error(
                    f"{context.name} holds the splits {splits}. Pass --split train, or all."
                )
            if len(seen) > 2 and TRAIN in seen:
                context.account.warn("splits", mixed_splits(context.name))
        return None


def _taken(context: ReadContext, members: Iterable[TarMember]) -> Iterator[TarMember]:
    watch = _SplitWatch(context)
    layout = Layout(context.name, (), None, kind=context.parsing.layout)
    for member in members:
        if member.content is None and (reason := _reason_against(member.path)) == "not text":
            pass_over_type(context.account, member.name, kind_of(member.path).type)
        elif member.content is None:
            context.account.pass_over(member.name, reason or "not a file")
        else:
            verdict = layout.verdict(member.path) if layout.kind == REPOSITORY else None
            if why := (verdict and verdict.reason) or watch.see(member.path):
                context.account.pass_over(member.name, why)
            else:
                context.account.files += 1
                is_document = verdict and verdict.is_document
                yield replace(member, is_document=True) if is_document else member


def _files(context: ReadContext, members: Iterable[TarMember]) -> Iterator[bytes | Iterator[Batch]]:
    parsing = context.parsing
    asked = parsing._replace(format=parsing.member_format or "", layout="")
    for member in members:
        recipe = Recipe(parsing_for(member, asked))
        data = member.content and member.content.whole
        if data and is_small_text(member, recipe) and is_one_document(data, recipe.parsing):
            yield data
        else:
            yield _documents_of(_inner(context, member, recipe))


def _inner(outer: ReadContext, member: TarMember, recipe: Recipe) -> ReadContext:
    claims, parsing = outer.claims.nested(), recipe.parsing
    if parsing.compression and outer.parsing.compression:
        claims.claim("second window", ORDINARY_WINDOW, f"for inflating {member.name}")
    claims.claim("library", FORMATS[parsing.format].memory, f"for reading {member.name}")
    inner = ReadContext(
        member, 0, member.size, parsing, Position(), outer.steps, outer.account, claims
    )
    inner.kept, inner.is_for_kept = outer.kept, outer.is_for_kept
    return inner


def _documents_of(member: ReadContext) -> Iterator[Batch]:
    passed_over = member.account.passed_over
    for batch in format_named(member.parsing.format).read(member):
        note_columns(member)
        yield batch
        del batch  # a long record must not be held while the next is read
    is_tar = member.parsing.format == "tar"
    member.account.files -= is_tar or member.account.passed_over > passed_over


def _samples(context: ReadContext, members: Iterable[TarMember]) -> Records:
    """Each as a record of its fields, with those of its JSON beside them."""
    groups = groupby(_taken(context, members), lambda member: sample_key(member.path)[0])
    records = ((n, _sample(context, files)) for n, (_, files) in enumerate(groups, 1))
    if context.parsing.columns_chosen or not (first := next(records, None)):
        return records
    if isinstance(first[1], dict) and _SAMPLE_TEXT in first[1] and not context.parsing.columns:
        context.parsing = context.parsing._replace(columns=(_SAMPLE_TEXT,), columns_chosen=True)
        return chain([first], records)
    chosen = surveyed(context, chain([first], records))
    if context.account.wordless:
        raise Error(
            f"The samples of {context.name} hold no text, only {context.account.wordless[0]}. "
            "Leave it out, or name a field with --column."
        )
    return chosen


def _sample(context: ReadContext, files: Iterable[TarMember]) -> object:
    record: dict[str, object] = {}
    for member in files:
        field = sample_key(member.path)[1]
        compression = kind_of(member.path).compression
        field = field.rpartition(".")[0] if compression else field
        parsing = context.parsing._replace(format="text", compression=compression, is_forced=True)
        inner = _inner(context, member, Recipe(parsing))
        held = Held(inner.claims, member.name, _FIELD_COPIES, "Divide it.")
        for block in inner.text_blocks():
            held.add(block)
        if not field.endswith("json"):
            record[field] = held.take().decode(errors=MARK_INVALID)
        elif isinstance(about := parsed(inner, held.take(), 1), Unusable):
            return Unusable(f"{member.path} is {about}")
        else:
            record = (about if isinstance(about, dict) else {}) | record | {field: about}
    return record
