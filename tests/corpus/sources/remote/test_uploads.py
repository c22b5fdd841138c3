"""Outputs on a service are those on the disk, byte for byte, whatever happens on the way."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import boto3
import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from servers import DUMMY_KEYS, Answer, serving
from support import MMBPE, real_texts
from writable import SESSION_SECRET, WritableCloudStorage, checking_md5, s3_error

import mmbpe
from mmbpe.cache.export import chunks, portable, token_files
from mmbpe.cli import commands
from mmbpe.corpus.outputs.destination import Destination, writer_of
from mmbpe.runtime.budget import RunOptions, alone_in_budget

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")

MIB = 1 << 20
LARGE = np.random.default_rng(0).bytes(17 * MIB)  # three parts
KINDS = {"hf": "tok", "gpt2": "tok", "tiktoken": "tok", "json": "store", "tsv": "store"}
KINDS |= dict.fromkeys(token_files.CACHE_FORMATS, "view")


@dataclass
class Folder:
    address: str
    options: dict
    contents: object
    put: object
    server: object = None
    unfinished: object = list
    stand_in: object = None

    @property
    def flags(self):
        return [f"--storage-option={key}={value}" for key, value in self.options.items()]

    @property
    def changes(self):
        return [each for each in self.server.requests if each.method not in ("GET", "HEAD")]

    def export(self, source, format, *more, status=0):
        call = ["export", source, "--format", format, "-o", f"{self.address}/out", *self.flags]
        return run(*call, *inexact(format), *more, status=status)

    def write(self, data, **options):
        Destination.of(f"{self.address}/a", self.options, **options).write_file(
            writer_of(lambda: [data])
        )

    def before(self, meddle):
        """`meddle` gets each request first, and the function that would answer it."""
        answer = self.server.answer
        self.server.answer = lambda request: meddle(request, answer)
        return lambda: setattr(self.server, "answer", answer)


def run(*arguments, status=0):
    """In this process, where the files are small."""
    result = CliRunner().invoke(commands, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def inexact(format):
    return ["--inexact"] * (format in ("tsv", "gpt2", "tiktoken"))


def on_disk(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def exported(source, format):
    with tempfile.TemporaryDirectory() as folder:
        run("export", source, "--format", format, "-o", f"{folder}/out", *inexact(format))
        return on_disk(folder)


@pytest.fixture
def on_s3(s3):
    keys = dict(
        zip(("aws_access_key_id", "aws_secret_access_key"), DUMMY_KEYS.values(), strict=True)
    )
    client = boto3.client("s3", "us-east-1", endpoint_url=s3.server.url, **keys)
    prefix = s3.address.removeprefix("s3://corpus/") + "/"
    where = {"Bucket": "corpus", "Prefix": prefix}

    def contents():
        keys = [each["Key"] for each in client.list_objects_v2(**where).get("Contents", ())]
        read = (client.get_object(Bucket="corpus", Key=key)["Body"].read() for key in keys)
        return {key.removeprefix(prefix): data for key, data in zip(keys, read, strict=True)}

    def unfinished():
        return [each["Key"] for each in client.list_multipart_uploads(**where).get("Uploads", ())]

    with serving(checking_md5(s3.server.answer)) as server:
        options = s3.options | {"endpoint_url": server.url}
        yield Folder(s3.address, options, contents, s3.put, server, unfinished, client)


@pytest.fixture
def on_gcs():
    with serving(storage := WritableCloudStorage()) as server:
        yield Folder(
            "gs://bucket/data",
            {"endpoint_url": server.url, "token": "anon", "project": "dummy"},
            lambda: {name.removeprefix("data/"): data for name, data in storage.files.items()},
            lambda name, data: storage.files.update({f"data/{name}": data}),
            server,
            lambda: [each for each in storage.sessions.values() if not each.get("is_done")],
            storage,
        )


@pytest.fixture
def on_files(tmp_path):
    def put(name, data):
        fsspec.filesystem("file", auto_mkdir=True).pipe(f"{tmp_path}/files/{name}", data)

    return Folder(f"file://{tmp_path}/files", {}, lambda: on_disk(tmp_path / "files"), put)


@pytest.fixture
def in_memory(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    yield Folder(
        f"memory:/{root}",
        {},
        lambda: {name[len(root) + 1 :]: memory.cat(name) for name in memory.find(root)},
        lambda name, data: memory.pipe(f"{root}/{name}", data),
    )
    memory.rm(root, recursive=True)


@pytest.fixture(params=["on_s3", "on_gcs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["on_s3", "on_gcs", "on_files", "in_memory"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two sets of a store, a tokenizer, and a shuffled view with a column."""
    sets = []
    for number in (0, 1):
        root, words = (
            tmp_path_factory.mktemp("made"),
            " ".join(real_texts(9)[-1 - number].split()[:500]),
        )
        rows = [{"text": words[7 * k : 7 * k + k % 90], "score": k + number} for k in range(1, 150)]
        store = mmbpe.ingest(texts=[words], output=root / "store", pattern="gpt2", workers=1)
        mmbpe.train(store, root / "tok", vocab_size=290, workers=1)
        cache = mmbpe.encode(
            texts=rows, tokenizer=root / "tok", keep=["score"], cache_dir=root, workers=1
        )
        view = mmbpe.select(cache, documents=[*range(80, 140, 2), *range(60)], workers=1)
        sets.append({"store": store.path, "tok": root / "tok", "view": view.path})
    return sets


@pytest.fixture(autouse=True)
def in_several_files(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 64)
    monkeypatch.setattr(portable, "_SEGMENT_TOKENS", 400)
    monkeypatch.setattr(token_files, "_LLMC_SHARD_TOKENS", 400)


@pytest.mark.parametrize(
    ("folder", "format"),
    [*(("on_gcs", format) for format in KINDS), ("on_s3", "mmbpe"), ("on_files", "mmbpe")],
    indirect=["folder"],
)
def test_every_export_is_the_local_one_and_is_sent_once(folder, format, made):
    source = made[0][KINDS[format]]
    folder.export(source, format)
    assert folder.contents() == (files := exported(source, format))
    assert len(files) > {"mmbpe": 6, "llmc": 1}.get(format, 0)
    if folder.server:
        folder.server.forget()
        assert "already" in folder.export(source, format).stderr and not folder.changes


@pytest.mark.parametrize(
    ("kind", "format", "main"),
    [
        ("view", "mmbpe", "out/manifest.json"),
        ("view", "megatron", "out.idx"),
        ("view", "llmc", "out_000000.bin"),
        ("tok", "hf", "out/meta.json"),
    ],
)
def test_a_reader_sees_a_whole_output_or_none_wherever_a_replacement_stops(
    on_gcs, made, kind, format, main
):
    old, new = (exported(each[kind], format) for each in made)
    on_gcs.export(made[0][kind], format)
    on_gcs.put("out/notes.txt", b"mine")
    assert "--overwrite" in on_gcs.export(made[1][kind], format, status=1).stderr
    assert on_gcs.contents() == old | {"out/notes.txt": b"mine"}
    states = []

    def watching(request, answer):
        reply = answer(request)
        if (state := dict(on_gcs.stand_in.files)) not in states:
            states.append(state)
        return reply

    stop_watching = on_gcs.before(watching)
    on_gcs.export(made[1][kind], format, "--overwrite")
    stop_watching()
    assert len(states) > 4
    for state in states:
        on_gcs.stand_in.files = dict(state)
        there = on_gcs.contents()
        if b"unfinished" not in there.get(main, b"unfinished"):
            assert any(whole.items() <= there.items() for whole in (old, new))
        on_gcs.stand_in.sessions.clear()
        on_gcs.export(made[1][kind], format, "--overwrite")
        assert on_gcs.contents() == new | {"out/notes.txt": b"mine"}
        sent = {each["name"].removeprefix("data/") for each in on_gcs.stand_in.sessions.values()}
        assert not {name for name in sent - {main} if new.get(name, 0) == there.get(name)}


def test_nothing_is_replaced_unasked_and_a_copy_counts_as_sent(folder):
    folder.put("a", b"theirs")
    with pytest.raises(mmbpe.Error, match=r"/a is there already.*--overwrite"):
        folder.write(b"others")
    folder.write(b"theirs")
    assert folder.contents() == {"a": b"theirs"}
    folder.write(b"", overwrite=True)
    assert folder.contents() == {"a": b""}


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
def test_a_file_that_appears_during_the_upload_stays(bucket, data):
    def racing(request, answer):
        if request.body and data.endswith(request.body):
            bucket.put("a", b"theirs")
        return answer(request)

    bucket.before(racing)
    with pytest.raises(mmbpe.Error, match="/a is there already"):
        bucket.write(data)
    assert bucket.contents()["a"] == b"theirs" and not bucket.unfinished()


def test_drops_throttling_and_changed_bytes_do_no_harm(bucket, caplog):
    turns = itertools.cycle(["drop", "slow", "lose the answer", "", "", ""])
    flips = iter(range(2))

    def failing(request, answer):
        turn = next(turns)
        if turn == "slow":
            return s3_error(503, "SlowDown") if "s3" in bucket.address else Answer(429)
        if len(request.body) == MIB and next(flips, None) is not None:
            request = request._replace(body=request.body[::-1])
        if turn != "drop":
            reply = answer(request)
        if turn in ("drop", "lose the answer"):
            raise ConnectionError
        return reply

    if isinstance(bucket.stand_in, WritableCloudStorage):
        bucket.stand_in.most_kept = 5 * MIB
    bucket.before(failing)
    bucket.write(LARGE)
    assert bucket.contents() == {"a": LARGE} and next(flips, None) is None
    assert "gs" in bucket.address or not bucket.unfinished()
    assert SESSION_SECRET not in caplog.text


def test_an_upload_that_gives_up_leaves_no_parts_and_tells_no_secret(bucket):
    def failing(request, answer):
        return s3_error(500, DUMMY_KEYS["secret"]) if len(request.body) == MIB else answer(request)

    mend = bucket.before(failing)
    with pytest.raises(mmbpe.Error, match="gave up") as error:
        bucket.write(LARGE)
    left = bucket.contents()
    assert [*left] == [".a.upload"] and not bucket.unfinished()
    assert not re.search("dummy-|secret", f"{error.value}{left}")
    mend()
    with pytest.raises(mmbpe.Error, match="another output is being written"):
        bucket.write(b"other")
    bucket.write(b"other", overwrite=True)
    assert bucket.contents() == {"a": b"other"}


def test_ctrl_c_waits_for_no_part(bucket):
    has_part, has_ended, was_in_time = threading.Event(), threading.Event(), []
    passes = itertools.count()

    def silent(request, answer):
        if len(request.body) < MIB:
            return answer(request)
        has_part.set()
        was_in_time.append(has_ended.wait(10))
        return Answer(503)

    def parts():
        yield LARGE[: 9 * MIB]
        if next(passes) and has_part.wait(10):
            raise KeyboardInterrupt

    bucket.before(silent)
    with pytest.raises(KeyboardInterrupt):
        Destination.of(f"{bucket.address}/a", bucket.options).write_file(writer_of(parts))
    has_ended.set()
    assert all(was_in_time) and not bucket.unfinished()


def test_a_login_is_no_part_of_a_name():
    place = Destination.of("ftp://me:pw@127.0.0.1:9")
    assert place.is_folder and "pw" not in f"{place.name} {place!r} {place / 'a'}"


def test_a_killed_upload_goes_on_from_its_parts(on_s3, made, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK", 1 << 18)
    ids = np.random.default_rng(0).integers(0, 256, 17 * MIB // 2).astype("<u2")
    ids[99_999::100_000] = ids[-1] = mmbpe.Tokenizer.load(made[0]["tok"]).eos_id
    ids.tofile(tmp_path / "ids.bin")
    cache = mmbpe.import_tokens([tmp_path / "ids.bin"], made[0]["tok"], check=False, workers=1)
    key = on_s3.address.removeprefix("s3://corpus/") + "/other"
    on_s3.stand_in.create_multipart_upload(Bucket="corpus", Key=key)

    def killing(request, answer):
        reply = Answer(503) if "partNumber=3" in request.path else answer(request)
        if "partNumber=2" in request.path:
            child.kill()
        return reply

    call = [
        "export",
        cache.path,
        "--format",
        "megatron",
        "-o",
        f"{on_s3.address}/out",
        *on_s3.flags,
    ]
    mend = on_s3.before(killing)
    child = subprocess.Popen([*MMBPE, *map(str, call)])
    assert child.wait() == -9
    assert [*on_s3.contents()] == [".out.idx.upload"] and len(on_s3.unfinished()) == 2
    mend()
    on_s3.server.forget()
    run(*call)
    assert not [each for each in on_s3.changes if "partNumber=2" in each.path]
    assert on_s3.contents()["out.bin"] == ids.tobytes() and on_s3.unfinished() == [key]
    assert [*on_s3.contents()] == ["out.bin", "out.idx"]


def test_a_file_past_a_limit_is_refused_before_any_request(on_s3):
    place = Destination.of(f"{on_s3.address}/a", on_s3.options)
    for size, words in [
        (1 << 40, "parts of a file of 1.0 TiB.*--memory 3..M"),
        (1 << 46, "48.8 TiB"),
    ]:
        with (
            pytest.raises(mmbpe.Error, match=words),
            alone_in_budget(RunOptions(memory="200M"), place.needs(0)),
        ):
            place.write_file(None, size)
    assert not on_s3.server.requests


def test_an_upload_whose_beginning_got_no_answer_is_aborted(on_s3):
    def losing(request, answer):
        reply = answer(request)
        if request.path.endswith("?uploads"):
            mend()
            raise ConnectionError
        return reply

    mend = on_s3.before(losing)
    on_s3.write(LARGE[: 9 * MIB])
    assert sum(each.path.endswith("?uploads") for each in on_s3.changes) == 2
    assert on_s3.contents() == {"a": LARGE[: 9 * MIB]} and not on_s3.unfinished()


def test_a_service_without_conditional_writes_is_written(on_s3):
    def old(request, answer):
        return (
            s3_error(501, "NotImplemented")
            if "if-none-match" in request.headers
            else answer(request)
        )

    on_s3.before(old)
    on_s3.write(b"data")
    assert on_s3.contents() == {"a": b"data"}


def test_a_source_that_changes_between_the_passes_is_not_sent(folder):
    versions = iter([b"first", b"other"])
    with pytest.raises(mmbpe.Error, match="source changed"):
        Destination.of(f"{folder.address}/a", folder.options).write_file(
            lambda file: file.write(next(versions))
        )
    assert [*folder.contents()] == [".a.upload"]


@pytest.mark.parametrize("turn", ["meta.json", "vocab.json", "tokenizer.json"])
def test_a_rank_that_is_overtaken_leaves_the_tokenizer_whole(on_gcs, made, turn):
    old, new = (mmbpe.Tokenizer.load(each["tok"]) for each in made)
    options = {"storage_options": on_gcs.options, "overwrite": True}
    old.save(on_gcs.address, **options)

    def overtaking(request, answer):
        if request.method == "POST" and f'/{turn}"'.encode() in request.body:
            mend()
            new.save(on_gcs.address, **options)
        return answer(request)

    mend = on_gcs.before(overtaking)
    new.save(on_gcs.address, **options)
    assert on_gcs.server.answer is on_gcs.stand_in and on_gcs.contents() == on_disk(made[1]["tok"])


def test_every_rank_may_save_the_same_tokenizer(bucket, made):
    tokenizer = mmbpe.Tokenizer.load(made[0]["tok"])
    with ThreadPoolExecutor(3) as ranks:
        save = lambda _: tokenizer.save(bucket.address, storage_options=bucket.options)  # noqa: E731
        list(ranks.map(save, range(3)))
    assert bucket.contents() == on_disk(made[0]["tok"])


def test_training_looks_at_the_bucket_first_and_keeps_what_it_cannot_send(on_s3, made, tmp_path):
    call = [
        "train",
        made[0]["store"],
        "-o",
        on_s3.address,
        *on_s3.flags,
        "--work-dir",
        tmp_path,
        "--workers",
        1,
    ]

    def denying(names):
        def deny(request, answer):
            is_denied = request.method == "PUT" and request.path.endswith(names)
            return s3_error(403, "AccessDenied") if is_denied else answer(request)

        return on_s3.before(deny)

    mend = denying("")
    assert "write and delete" in run(*call, "--vocab-size", 290, status=1).stderr
    assert not os.listdir(tmp_path)
    mend()
    mend = denying("/tokenizer.json")
    kept = re.search(r"kept in (\S+),", run(*call, "--vocab-size", 290, status=1).stderr)[1]
    assert on_disk(kept) == on_disk(made[0]["tok"])
    assert json.loads(on_s3.contents()["meta.json"])["unfinished"]
    mend()
    assert "Resuming" in run(*call, "--vocab-size", 290).stderr
    run(*call, "--vocab-size", 290)
    assert on_s3.contents() == on_disk(made[0]["tok"]) and not os.listdir(tmp_path)
    assert "--overwrite" in run(*call, "--vocab-size", 280, status=1).stderr
    assert not os.listdir(tmp_path)

    rest = [made[0]["store"], "--vocab-size", 270, "--workers", 1, "-o"]
    run("prune", on_s3.address, *rest, on_s3.address, *on_s3.flags, "--overwrite")
    run("prune", made[0]["tok"], *rest, tmp_path / "small")
    assert on_s3.contents() == on_disk(tmp_path / "small")


@pytest.mark.parametrize(
    "address",
    [
        "http://me:pw@127.0.0.1:9/a?sig=pw",
        "hf://a/b",
        "simplecache::memory://a",
        "memory://a?pw=pw",
        "memory://run[1]/a",
    ],
)
def test_an_address_that_cannot_be_written_is_refused(address, made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = run("export", made[0]["view"], "--format", "mmbpe", "-o", address, status=2).stderr
    assert "address" in said and "pw" not in said and not os.listdir()


def test_a_released_cache_is_read_whole_before_any_of_it_is_sent(in_memory, tmp_path):
    cache = shutil.copytree(Path(__file__).parents[3] / "released/2/portable", tmp_path / "old")
    opened, (segment,) = mmbpe.TokenCache.open(cache), cache.glob("segments/*")
    token_files.export_cache(opened, "mmbpe", f"{in_memory.address}/sound")
    assert [*map(list, mmbpe.TokenCache.open(f"{in_memory.address}/sound"))] == [*map(list, opened)]
    segment.write_bytes(bytes([(data := segment.read_bytes())[0] ^ 1]) + data[1:])
    with pytest.raises(mmbpe.Error, match=segment.name):
        token_files.export_cache(opened, "mmbpe", f"{in_memory.address}/rotten")
    assert not [name for name in in_memory.contents() if "rotten" in name]


def test_the_manuals_whole_run(on_s3, tmp_path, monkeypatch):
    page = (Path(__file__).parents[4] / "docs/cluster.md").read_text("utf-8")
    page = page.partition("## From a corpus to")[2].replace("s3://bucket", on_s3.address)
    shell, python = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    lines = (json.dumps({"text": text[:4000]}) + "\n" for text in real_texts(8))
    on_s3.put("corpus/a.jsonl", "".join(lines).encode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MMBPE_WORKERS", "1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", on_s3.server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", DUMMY_KEYS["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", DUMMY_KEYS["secret"])
    ingest, train, encode, export, verify = re.findall(r"mmbpe (\w+ [^)\n]+)", shell)
    run(*shlex.split(ingest))
    run(*shlex.split(train.replace("32000", "300")))
    caches = []
    for shard in "0123":
        caches.append(run(*shlex.split(encode.replace("$shard", shard))).stdout.strip())
        run(*shlex.split(export.replace("$shard", shard).replace("$cache", caches[-1])))
    run(*shlex.split(verify))
    exec(python.replace("range(100)", "range(3)"), names := {})
    local = mmbpe.Loader([caches], batch_size=8, block_size=1024)
    *_, (inputs, _) = itertools.islice(local, 3)
    assert (inputs == names["inputs"]).all() and local.state_dict() == names["state"]
