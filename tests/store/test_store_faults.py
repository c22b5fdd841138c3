"""Kills, rivals, full disks and damaged files, for ingest."""

import gzip
import json
import shutil
import signal

import pytest
from faults import (
    files_limited_to,
    flip_a_byte,
    forked,
    killed_at_every_point,
    stalled_command,
    status_of,
    truncate,
)
from stores import counts_in, expected_counts, files_in, rare_words
from support import real_texts, run_cli, wait_until

import mmbpe
from mmbpe.corpus.piece import Piece
from mmbpe.corpus.plan import group_pieces
from mmbpe.corpus.recipe import Parsing, Recipe
from mmbpe.corpus.sources.source import LocalFile
from mmbpe.jobs.database import Database
from mmbpe.store.store import verify_store

TEXTS = [text[:1500] for text in real_texts(6)]
EXPECTED = expected_counts(TEXTS)


def ingest(inputs, folder, **options):
    return mmbpe.ingest(inputs, folder, pattern="gpt2", **options)


def write_lines(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def data(tmp_path, small_tasks):
    return [
        write_lines(tmp_path / "a.jsonl", TEXTS[:2]),
        write_lines(tmp_path / "b.jsonl", TEXTS[2:]),
    ]


@pytest.mark.parametrize(("kill", "stride"), [(signal.SIGKILL, 1), (signal.SIGINT, 3)])
@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.usefixtures("quick_recovery")
def test_a_kill_before_any_file_operation_loses_nothing(data, tmp_path, kill, stride, grows):
    def before(folder):
        if grows:
            ingest(data[0], folder)

    def job(folder):
        return ingest(data, folder)

    before(tmp_path / "calm")
    calm = job(tmp_path / "calm")
    for folder in killed_at_every_point(job, tmp_path, kill, stride, before):
        try:
            assert counts_in(folder) in [EXPECTED, *[expected_counts(TEXTS[:2])] * grows]
        except mmbpe.Error as error:
            assert "mmbpe ingest" in str(error)  # not finished, or not there
        store = ingest(data, folder)
        assert (counts_in(store), store.documents) == (EXPECTED, len(TEXTS))
        assert len(files_in(folder)) == len(files_in(calm.path))
        assert not verify_store(folder)


@pytest.mark.usefixtures("quick_recovery")
def test_a_stop_between_any_two_transactions_loses_nothing(data, tmp_path, monkeypatch):
    write, left = Database.write, [0]

    def failing(database, change):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        return write(database, change)

    monkeypatch.setattr(Database, "write", failing)
    ingest(data, tmp_path / "calm")
    transactions = -left[0]
    assert transactions > 3
    for point in range(1, transactions + 1):
        left[0] = point
        with pytest.raises(KeyboardInterrupt):
            ingest(data, tmp_path / str(point))
        assert counts_in(ingest(data, tmp_path / str(point))) == EXPECTED


@pytest.mark.parametrize("victim", ["driver", "interrupt", "worker"])
def test_a_killed_command_leaves_no_worker_and_resumes(tmp_path, victim):
    path, folder = tmp_path / "a.txt", tmp_path / "store"
    path.write_bytes(rare_words(100_000) * 50)
    command = ["ingest", path, "-o", folder, "--pattern", "gpt2", "--workers", "2"]
    process = stalled_command("mmbpe.runtime.pool.processes.Dispatcher.offer", *command)
    wait_until(lambda: any(folder.glob(".mmbpe-scratch/*")))
    workers = process.children()
    target = workers[0] if victim == "worker" else process
    target.send_signal(signal.SIGINT if victim == "interrupt" else signal.SIGKILL)
    said = process.communicate()[1]  # the pipe ends when the workers do
    assert "Traceback" not in said
    assert {"driver": "", "interrupt": "Interrupted", "worker": "worker process"}[victim] in said
    assert (len(workers), bool(process.returncode)) == (2, True)
    run_cli(*command)
    assert mmbpe.Store.open(folder).words == 5_000_000
    assert not (folder / ".mmbpe-scratch").exists()


def test_the_work_before_a_corrupt_file_is_kept(tmp_path, caplog):
    good, bad = write_lines(tmp_path / "a.jsonl", TEXTS[:2]), tmp_path / "b.jsonl.gz"
    whole = gzip.compress(write_lines(tmp_path / "plain", TEXTS[2:]).read_bytes())
    bad.write_bytes(whole[:-100])
    with pytest.raises(mmbpe.Error, match=r"b\.jsonl\.gz"):
        ingest([good, bad], tmp_path / "store")
    bad.write_bytes(whole)
    with caplog.at_level("INFO"):
        assert counts_in(ingest([good, bad], tmp_path / "store")) == EXPECTED
    assert "Skipped 1 file" in caplog.text


@pytest.mark.parametrize("mended", [True, False])
def test_a_half_counted_file_can_be_mended_or_left_out(data, tmp_path, mended):
    whole = data[1].read_text()
    data[1].write_text(whole + "{broken\n")
    with pytest.raises(mmbpe.Error, match=r"b\.jsonl"):
        ingest(data, tmp_path / "store", on_error="fail")
    data[1].write_text(whole)
    if mended:
        assert counts_in(ingest(data, tmp_path / "store", on_error="fail")) == EXPECTED
    else:
        with pytest.warns(mmbpe.DataWarning, match=r"Left out .*b\.jsonl"):
            store = ingest(data[0], tmp_path / "store", on_error="fail")
        assert (counts_in(store), store.documents) == (expected_counts(TEXTS[:2]), 2)


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("again", [TEXTS, TEXTS[::-1]])
def test_a_stream_that_broke_off_is_not_counted_twice(tmp_path, small_tasks, again):
    def breaking():
        yield from TEXTS[:5]
        raise ConnectionError

    with pytest.raises(mmbpe.Error, match="texts= failed: ConnectionError"):
        ingest(None, tmp_path / "store", texts=breaking())
    assert counts_in(ingest(None, tmp_path / "store", texts=again)) == EXPECTED


@pytest.mark.parametrize("limit", [100, 5000, 10_000, 20_000])
def test_a_full_disk_is_named_and_the_run_can_go_on(data, tmp_path, limit):
    with files_limited_to(limit), pytest.raises(mmbpe.Error, match="no space left"):
        ingest(data, tmp_path / "store")
    assert counts_in(ingest(data, tmp_path / "store")) == EXPECTED


def test_rivals_take_turns(data, tmp_path):
    def add(path):
        ingest(path, tmp_path / "store")

    assert [*map(status_of, [forked(add, path) for path in data * 2])] == [0] * 4
    assert counts_in(tmp_path / "store") == EXPECTED


@pytest.mark.parametrize("harm", [flip_a_byte, truncate, lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["manifest.json", "chunks/1-000.npy.zst"])
def test_a_damaged_file_is_named(data, tmp_path, name, harm):
    folder = ingest(data[0], tmp_path / "store").path
    harm(folder / name)
    assert name in run_cli("verify", folder, status=1).stderr
    with pytest.raises(mmbpe.Error, match=name):
        ingest(data[1], folder)
    with pytest.raises(mmbpe.Error, match=name):
        mmbpe.train(folder, vocab_size=300)


@pytest.mark.parametrize("harm", [flip_a_byte, truncate, lambda path: path.unlink()])
def test_a_damaged_word_index_is_named_and_made_again(data, tmp_path, harm):
    folder = ingest(data, tmp_path / "store").path
    harm(folder / "words.lmdb")
    assert "words.lmdb" in run_cli("verify", folder, status=1).stderr
    assert ingest(data, folder).count(" the") == EXPECTED[" the"]
    assert not verify_store(folder)


@pytest.mark.parametrize("harm", [truncate, lambda path: path.unlink()])
def test_a_lost_journal_is_named_and_the_store_can_be_overwritten(data, tmp_path, harm):
    folder = ingest(data[0], tmp_path / "store").path
    harm(folder / "journal.lmdb")
    assert "journal.lmdb" in run_cli("verify", folder, status=1).stderr
    with pytest.raises(mmbpe.Error, match=r"journal\.lmdb is damaged.*--overwrite"):
        ingest(data, folder)
    assert counts_in(folder) == expected_counts(TEXTS[:2])
    assert counts_in(ingest(data, folder, overwrite=True)) == EXPECTED


def test_overwriting_keeps_the_old_store_until_the_new_one_is_whole(data, tmp_path, caplog):
    folder = mmbpe.ingest(texts=["old"], output=tmp_path / "store").path
    whole = data[1].read_text()
    data[1].write_text(whole + "{broken\n")
    for _ in range(2):
        with pytest.raises(mmbpe.Error, match=r"b\.jsonl"):
            ingest(data, folder, overwrite=True, on_error="fail")
        assert counts_in(folder) == {"old": 1}
    data[1].write_text(whole)
    assert counts_in(ingest(data, folder, overwrite=True, on_error="fail")) == EXPECTED
    assert not verify_store(folder)
    assert counts_in(ingest(data, folder, on_error="fail")) == EXPECTED


def test_the_truncated_database_of_an_unfinished_store_is_named(data, tmp_path):
    data[1].write_text(data[1].read_text() + "{broken\n")
    with pytest.raises(mmbpe.Error):
        ingest(data, tmp_path / "store", on_error="fail")
    truncate(tmp_path / "store/journal.lmdb")
    with pytest.raises(mmbpe.Error, match=r"journal\.lmdb is damaged"):
        ingest(data[0], tmp_path / "store", on_error="fail")


def test_a_newer_format_is_refused(data, tmp_path):
    manifest = ingest(data, tmp_path / "store").path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    for use in (mmbpe.Store.open, lambda folder: ingest(data, folder)):
        with pytest.raises(mmbpe.Error, match=r"version 99.*Upgrade"):
            use(manifest.parent)


def test_a_folder_of_other_things_is_left_alone(data, tmp_path):
    folder = tmp_path / "notes"
    folder.mkdir()
    shutil.copy(data[0], folder / "manifest.json")
    before = files_in(folder)
    with pytest.raises(mmbpe.Error, match="not an mmbpe store"):
        ingest(data, folder)
    assert files_in(folder) == before


def test_a_half_counted_file_that_moves_is_not_counted_twice(data, tmp_path):
    whole, moved = data[1].read_text(), tmp_path / "moved.jsonl"
    data[1].write_text(whole + "{broken\n")
    for path in (data[1], moved):
        data[1] = data[1].rename(path)
        with pytest.raises(mmbpe.Error, match=path.name):
            ingest(data, tmp_path / "store", on_error="fail")
    moved.write_text(whole)
    assert counts_in(ingest(data, tmp_path / "store", on_error="fail")) == EXPECTED


def test_what_is_left_of_a_large_file_shares_no_task():
    def piece(name, index=0, is_last=True):
        file = LocalFile(name=name, location=name, size=0, version=())
        return Piece(file, 0, 10, Recipe(Parsing("text")), index, is_last)

    units = [[piece("a"), piece("b")], [piece("c", 3, False), piece("c", 5, False)], [piece("d")]]
    assert list(group_pieces([piece for unit in units for piece in unit], None, 1)) == units
