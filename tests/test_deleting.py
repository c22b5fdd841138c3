"""A command deletes only what is on its record, and a kill at any step of that changes nothing."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from faults import forked, status_of
from stores import counts_in, files_in
from support import run_cli

import mmbpe
from mmbpe.cache.export import token_files
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cache.prune import prune
from mmbpe.store import writer
from mmbpe.store.contents import Contents
from mmbpe.store.store import export_store
from mmbpe.store.writer import StoreWriter
from mmbpe.tokenizer.exporting import export_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

RELEASED = Path(__file__).parent / "released"
RUN = {"workers": 1, "memory": "256M"}
INPUTS = {
    "a": {"de": "hallo welt", "en": "hello world, hello"},
    "b": {"de": "noch mehr", "fr": "bonjour le monde"},
    "c": {"fr": "salut"},
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """In the current folder. No power is cut and no journal is damaged, so both checks can go."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for module in ("jobs.database", "store.migration"):
        monkeypatch.setattr(f"mmbpe.{module}.salvage", lambda a, b, _: shutil.copyfile(a, b))
    monkeypatch.setattr(token_files, "_LLMC_SHARD_TOKENS", 12)
    for name, texts in INPUTS.items():
        rows = (json.dumps({"lang": lang, "text": text}) + "\n" for lang, text in texts.items())
        Path(f"{name}.jsonl").write_text("".join(rows))


def ingest(name, output="out/store", **options):
    return mmbpe.ingest(f"{name}.jsonl", output, pattern="gpt2", **RUN, **options)


def group(name, output="out", **options):
    return ingest(name, output, group_by="lang", **options)


def encode(name, cache_dir="out"):
    return mmbpe.encode(f"{name}.jsonl", tokenizer(), cache_dir=cache_dir, **RUN)


@functools.cache
def tokenizer(version=1):
    return mmbpe.Tokenizer.load(RELEASED / {1: "1/tokenizer", 2: "2/bpe"}[version])


def train(**options):
    return mmbpe.train("in", "out/tok", vocab_size=265, **RUN, **options)


def moved_input():
    ingest("a")
    os.rename("a.jsonl", "moved.jsonl")


def first_release(name):
    shutil.copytree(RELEASED / "1/from-files/corpus", "corpus")
    shutil.copytree(RELEASED / "1" / name, "out/store")


def exports(format):
    def export(name):
        export_cache(encode(name, "in"), format, "out/data", overwrite=True)

    return lambda: export("a"), lambda: export("c" if format == "llmc" else "b")


# What is there before, and the job.
JOBS = {
    "ingest": (None, lambda: ingest("a")),
    "adding": (lambda: ingest("a"), lambda: ingest("b")),
    "a moved input": (moved_input, lambda: ingest("moved")),
    "overwriting": (lambda: (ingest("a"), ingest("c")), lambda: ingest("b", overwrite=True)),
    "groups": (None, lambda: group("a")),
    "adding groups": (lambda: group("a"), lambda: group("b")),
    "overwriting groups": (lambda: group("a"), lambda: group("b", overwrite=True)),
    "migrating": (lambda: first_release("store"), lambda: ingest("a")),
    "migrating a stopped store": (
        lambda: first_release("from-files/stopped.store"),
        lambda: mmbpe.ingest("corpus/a.txt", "out/store", pattern="gpt2", **RUN),
    ),
    "train": (lambda: (ingest("a", "in"), tokenizer().save("out/tok")), train),
    "unigram": (lambda: ingest("a", "in"), lambda: train(algorithm="unigram")),
    "save": (lambda: tokenizer(2).save("out"), lambda: tokenizer().save("out")),
    "gpt2": (None, lambda: export_tokenizer(tokenizer(), "gpt2", "out", inexact=True)),
    "counts": (
        lambda: ingest("a"),
        lambda: export_store(Contents.of("out/store"), "json", Path("out/counts.json")),
    ),
    "encode": (lambda: encode("a"), lambda: encode("b")),
    "cache prune": (
        lambda: (encode("a"), encode("b")),
        lambda: prune(Path("out").absolute(), max_size=0),
    ),
    **{format: exports(format) for format in token_files.CACHE_FORMATS},
    "llmc shards": (None, lambda: export_cache(encode("a", "in"), "llmc", "out/data")),
}


def killed_at(point, kill, job):
    """SIGKILL comes before the call. Python notices Ctrl-C only after it."""
    calls = itertools.count()

    def watched(call):
        def run(path, *more, **options):
            is_due = ("dir_fd" in options or os.path.lexists(path)) and next(calls) == point
            if is_due and kill == signal.SIGKILL:
                signal.raise_signal(kill)
            try:
                return call(path, *more, **options)
            finally:
                if is_due:
                    signal.raise_signal(kill)

        return run

    for name in ("replace", "rename", "unlink", "remove", "rmdir"):
        setattr(os, name, watched(getattr(os, name)))
    job()
    return 0 if next(calls) <= point else 130


def left():
    """Every name, and every file's bytes but a journal's, whose tasks have random names."""
    return {
        path: path.is_file() and path.stem != "journal" and path.read_bytes()
        for path in Path("out").rglob("*")
    }


def stores_as_read():
    """What `train out/*` would be given, or None if it is refused."""
    with contextlib.suppress(mmbpe.Error):
        return {path.name: counts_in(path) for path in Path("out").glob("[!.]*")} or None
    return None


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_killed_at_any_rename_or_delete_ends_as_an_undisturbed_one(name, kill):
    prepare, job = JOBS[name]
    os.mkdir("out")
    if prepare:
        prepare()
    shutil.copytree("out", "before")
    old = stores_as_read()
    job()
    expected, new = left(), stores_as_read()
    for point in itertools.count():
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        if not (status := status_of(forked(killed_at, point, kill, job))):
            break
        assert status in (-signal.SIGKILL, 130), point
        assert stores_as_read() in (old, new, None), point
        job()
        assert left() == expected, point
    assert point > 1


def stopped_at(monkeypatch, owner, name, job):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupt)
        job()


def names():
    return sorted(path.name for path in Path("out").glob("[!.]*"))


def put(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return lambda: all(Path(path).read_text() == "mine" for path in paths)


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_files_in_a_store_stay(overwrite):
    ingest("a")
    are_there = put(
        *(f"out/store/{folder}/notes" for folder in (".", "chunks", "spills", "scratch"))
    )
    put(old_scratch := f"out/store/scratch/{'0' * 32}.spill")
    assert ingest("b", overwrite=overwrite).documents == (2 if overwrite else 4)
    assert are_there() and not os.path.exists(old_scratch)


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_stores_among_the_groups_stay(overwrite):
    group("a")
    shutil.copytree("out/de", "out/de.backup")
    shutil.move(group("c", "elsewhere")["fr"].path, "out/fr")
    others = files_in(Path("out/de.backup")), files_in(Path("out/fr"))
    are_there, before = put("out/en/notes"), stores_as_read()
    with pytest.raises(mmbpe.Error, match="fr is in the way"):
        group("b", overwrite=overwrite)
    assert stores_as_read() == before
    os.rename("out/fr", "out/french")
    assert counts_in(group("b", overwrite=overwrite)["fr"]) == {"bonjour": 1, " le": 1, " monde": 1}
    assert (files_in(Path("out/de.backup")), files_in(Path("out/french"))) == others
    assert are_there() and (os.listdir("out/en") == ["notes"]) == overwrite


def test_a_store_that_took_the_place_of_a_group_stays():
    group("b")
    shutil.rmtree("out/de")
    shutil.move(group("a", "elsewhere")["de"].path, "out/de")
    group("c", overwrite=True)
    assert counts_in("out/de") == {"hallo": 1, " welt": 1}


def test_groups_are_overwritten_when_damaged_but_not_without_their_record():
    group("a")
    put("out/en/manifest.json")
    group("b", overwrite=True)
    assert names() == ["de", "fr"]
    os.remove("out/.mmbpe-groups/journal.lmdb")
    with pytest.raises(mmbpe.Error, match="Move or delete them"):
        group("c", overwrite=True)
    assert names() == ["de", "fr"]


def test_the_groups_of_a_stopped_run_go_when_their_input_does(monkeypatch):
    def stream(*values, **options):
        rows = [{"lang": value, "text": "a"} for value in values]
        mmbpe.ingest(texts=rows, output="out", group_by="lang", **RUN, **options)

    for options in ({}, {"overwrite": True}):
        stopped_at(monkeypatch, writer, "seal", lambda: stream("de", "en"))
        stream("fr", **options)
        assert names() == ["fr"]


def test_a_stopped_replacement_is_not_added_to_another_stream(monkeypatch):
    def overwrite(text):
        return mmbpe.ingest(texts=[text], output="out", overwrite=True, **RUN)

    stopped_at(monkeypatch, StoreWriter, "finish", lambda: overwrite("one"))
    assert counts_in(overwrite("two")) == {"two": 1}


def test_the_groups_of_release_0_2_are_overwritten():
    shutil.copytree(RELEASED / "2/groups", "out")
    group("b", overwrite=True)
    assert names() == ["de", "fr"]


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "vocab.json", "chat_template.jinja", "additional_chat_templates/a.jinja"],
)
def test_a_tokenizer_replaces_other_files_only_on_request(name):
    if name.endswith(".jinja"):
        tokenizer().save("out/tok")
    is_there = put(f"out/tok/{name}")
    ingest("a", "in")
    for save in (
        lambda **options: tokenizer().save("out/tok", **options),
        lambda **options: export_tokenizer(tokenizer(), "hf", "out/tok", **options),
        lambda **options: mmbpe.prune(tokenizer(), "in", "out/tok", vocab_size=260, **options),
        train,
    ):
        with pytest.raises(mmbpe.Error, match=f"{name}.*--overwrite"):
            save()
        assert is_there()
    assert train(overwrite=True).fingerprint == mmbpe.Tokenizer.load("out/tok").fingerprint
    assert b"mine" not in files_in(Path("out")).values()


def test_a_portable_cache_replaces_only_its_own_files():
    is_there = put("out/sources.bin")
    with pytest.raises(mmbpe.UsageError, match=r"sources\.bin"):
        export_cache(encode("a", "in"), "mmbpe", "out")
    (shared,) = Path("in").glob("shared/*/segments")
    segments = files_in(shared)
    other = encode("b", "other")
    export_cache(other, "mmbpe", shared.parent)
    assert is_there() and segments.items() <= files_in(shared).items()


def test_the_shards_of_an_earlier_export_go_on_request():
    export_cache(encode("a", "in"), "llmc", "out/train.bin")
    is_there = put("out/train_notes.bin")
    export_cache(encode("c", "in"), "llmc", "out/train.bin", overwrite=True)
    assert names() == ["train.bin", "train_notes.bin"] and is_there()


@pytest.mark.parametrize("option", ["cpu_profile", "memory_profile", "report"])
def test_a_profile_replaces_only_an_earlier_one(option):
    ingest("a", "in")
    for algorithm in ("bpe", "unigram", "bpe"):
        train(algorithm=algorithm, **{option: "profile"})
    before = Path("b.jsonl").read_bytes()
    with pytest.raises(mmbpe.Error, match=r"would replace b\.jsonl"):
        train(**{option: "b.jsonl"})
    assert Path("b.jsonl").read_bytes() == before


def test_a_page_replaces_only_an_earlier_one():
    def evaluate(page):
        arguments = ["eval", "--html", page, "a.jsonl", "-t", RELEASED / "1/tokenizer"]
        return run_cli(*arguments, "--memory", "256M", status=int(page == "saved.html"))

    Path("saved.html").write_text("<!DOCTYPE html>\n<html>mine</html>")
    assert "would replace saved.html" in evaluate("saved.html").stderr
    for _ in range(2):
        evaluate("page.html")
