"""What the tests of reading share: writers of every format, and a plain way to read one back."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from mmbpe.corpus import batch as batching
from mmbpe.corpus import cutting
from mmbpe.corpus.account import Account
from mmbpe.corpus.audit import Audit
from mmbpe.corpus.corpus import Corpus, refuse_idle_options
from mmbpe.corpus.formats import format, text
from mmbpe.corpus.formats.registry import FORMATS
from mmbpe.corpus.options import ReadOptions
from mmbpe.corpus.piece import PieceReader
from mmbpe.corpus.sources import decoding

COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": zstandard.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
}


class BeforeSpaces:
    """A cutter whose cuts a test can recognise."""

    def cut_within(self, window):
        return window.find(b" ", 1) if b" " in window[1:] else None

    def last_cut(self, text):
        return text.rfind(b" ", 1) if b" " in text[1:] else None


def shrink(monkeypatch, block=64, piece=300):
    """Make small files meet every edge that large ones do."""
    for name in FORMATS:  # one that was first imported now would keep the small size
        format.format_named(name)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block)
    monkeypatch.setattr(format, "PIECE_BYTES", piece)
    monkeypatch.setattr(text, "_WINDOW", 32)
    monkeypatch.setattr(text, "BATCH_BYTES", 64)
    monkeypatch.setattr(cutting, "BATCH_BYTES", 64)
    monkeypatch.setattr(batching, "BATCH_BYTES", 64)


def pieces(inputs=None, texts=None, **options):
    return list(Corpus(inputs, texts, ReadOptions(**options)).pieces(BeforeSpaces(), Path()))


def batches(inputs=None, texts=None, *, account=None, cutter=BeforeSpaces, **options):
    return batches_in(Corpus(inputs, texts, ReadOptions(**options)), cutter, account)


def batches_in(corpus, cutter, account=None):
    """As a job reads them. `account` gets the job's."""
    refuse_idle_options([corpus])
    survey, audit = corpus.survey(), Audit(corpus.options.on_error)
    with tempfile.TemporaryDirectory() as scratch:
        for piece in corpus.pieces(cutter(), Path(scratch)):
            yield from (read := PieceReader([piece], cutter()))
            audit.enter(piece, *read.accounts)
            piece.source.discard()
        assert not list(Path(scratch).iterdir())
    whole = corpus.account_with(audit.close(survey.bytes), audit.files)
    whole.report()
    (account or Account()).add(whole)


def documents_in(batches):
    documents = []
    is_open = False
    for batch in batches:
        parts = [part.decode() for part in batch.documents()]
        assert batch.continued == is_open
        if batch.continued:
            assert parts[0][:1] in (" ", ""), "a document was cut where the cutter did not say"
            documents[-1] += parts.pop(0)
        documents += parts
        is_open = batch.unfinished
    assert not is_open
    return documents


def read(inputs=None, texts=None, **options):
    return documents_in(batches(inputs, texts, **options))


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def as_jsonl(records, **settings):
    return "".join(json.dumps(record, **settings) + "\n" for record in records).encode()


def as_csv(records, **settings):
    out = io.StringIO()
    writer = csv.DictWriter(out, records[0], **settings)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue().encode()


def as_table(records):
    return records if isinstance(records, pa.Table) else pa.Table.from_pylist(records)


def as_parquet(records, **settings):
    out = io.BytesIO()
    pq.write_table(as_table(records), out, **settings)
    return out.getvalue()


def as_arrow(records, new=pa.ipc.new_stream, **settings):
    table, out = as_table(records), io.BytesIO()
    with new(out, table.schema, options=pa.ipc.IpcWriteOptions(**settings)) as writer:
        writer.write_table(table, 7)
    return out.getvalue()


def as_tar(files, **settings):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", **settings) as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return out.getvalue()


def as_zip(files, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


def _as_polars_file(records):
    """An Arrow file whose schema lacks the eight bytes of mark and size."""
    data = as_arrow(records, pa.ipc.new_file)
    return data[:8] + data[data.index(b"\xff" * 4) + 8 :]


def _as_text(records):
    return "".join(record["text"] + "<|endoftext|>" for record in records)


_SMALL_PAGES = {"data_page_size": 100, "write_batch_size": 3}

# The name of a file, and how records with a "text" are written into it.
FORMS = {
    "a.txt": lambda rows: _as_text(rows).encode(),
    "utf16.TXT": lambda rows: _as_text(rows).encode("utf-16"),
    "utf32.txt": lambda rows: ("\ufeff" + _as_text(rows)).encode("utf-32-be"),
    "a.jsonl": as_jsonl,
    "raw.NDJSON": lambda rows: as_jsonl(rows, ensure_ascii=False),
    "windows.jsonl": lambda rows: b"\xef\xbb\xbf" + as_jsonl(rows).replace(b"\n", b"\r\n\r\n")[:-4],
    "lines.json": as_jsonl,
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2).encode("utf-16"),
    "values.json": lambda rows: as_jsonl(rows, indent=1),
    "array.jsonl": lambda rows: json.dumps(rows).encode(),
    "mac.jsonl": lambda rows: as_jsonl(rows).replace(b"\n", b"\r"),
    "strings.json": lambda rows: json.dumps([row["text"] for row in rows]).encode(),
    "a.csv": as_csv,
    "excel.csv": lambda rows: b"\xef\xbb\xbfMy corpus;\r\n;\r\n" + as_csv(rows, delimiter=";"),
    "a.tsv": lambda rows: as_csv(rows, delimiter="\t"),
    "a.parquet": as_parquet,
    "groups.parquet": lambda rows: as_parquet(rows, row_group_size=3),
    "pages.parquet": lambda rows: as_parquet(rows, use_dictionary=False, **_SMALL_PAGES),
    "mixed.parquet": lambda rows: as_parquet(
        rows, dictionary_pagesize_limit=200, data_page_version="2.0", **_SMALL_PAGES
    ),
    "polars.feather": _as_polars_file,
    "stream.arrow": as_arrow,
    "file.arrow": lambda rows: as_arrow(rows, pa.ipc.new_file, compression="zstd"),
    **{
        f"b{extension}{suffix}": lambda rows, c=compress, w=write: c(w(rows))
        for suffix, compress in COMPRESSORS.items()
        for extension, write in {".jsonl": as_jsonl, ".CSV": as_csv}.items()
    },
    "b.txt.gz": lambda rows: gzip.compress(_as_text(rows).encode()),
    "b.parquet.gz": lambda rows: gzip.compress(as_parquet(rows)),
    "b.arrow.zst": lambda rows: zstandard.compress(as_arrow(rows)),
}


def write_form(folder, name, documents):
    records = [{"id": index, "text": document} for index, document in enumerate(documents)]
    return saved(folder / name, FORMS[name](records))
