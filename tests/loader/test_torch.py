"""All that needs torch, transformers or datasets to read a cache, since they are slow to import."""

import runpy
from itertools import islice, pairwise
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from cache.caches import documents, ids_of
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments

import mmbpe
from mmbpe.cache.export.token_files import export_cache

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/fine_tune_on_chats.py")


def loader_of(cache, **options):
    return mmbpe.Loader(cache, **{"batch_size": 2, "block_size": 256, "epochs": 1} | options)


def inputs_of(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.mark.parametrize(("workers", "packing"), [(0, None), (3, "documents")])
def test_workers_keep_the_order_and_resume(chats, workers, packing):
    loader = loader_of(chats, packing=packing, rank=1, world_size=2, boundaries=True)
    next(loader)
    dataset = loader.as_torch()
    batches = list(DataLoader(dataset, batch_size=None, num_workers=workers))
    assert len(batches) == len(dataset) == len(loader) - 1 > 5

    stopped, resumed = (
        StatefulDataLoader(dataset, batch_size=None, num_workers=workers) for _ in range(2)
    )
    first = inputs_of(islice(stopped, 4))
    resumed.load_state_dict(stopped.state_dict())
    assert first + inputs_of(resumed) == inputs_of(batches) == inputs_of(resumed)

    for batch, (inputs, targets, positions, _) in zip(batches, loader, strict=True):
        assert {type(tensor) for tensor in batch.values()} == {torch.Tensor}
        assert np.array_equal(batch["input_ids"], inputs)
        assert np.array_equal(batch["labels"][:, 1:], targets[:, :-1])
        assert np.array_equal(batch["position_ids"], positions)


def test_joined_batches_keep_the_order_and_each_pass_takes_it_up(chats):
    expected = [x.tolist() for inputs, _ in loader_of(chats, epochs=2) for x in inputs]
    loader = loader_of(chats, batch_size=1)
    dataset, found = loader.as_torch(), []
    batches = DataLoader(dataset, batch_size=4, num_workers=3, persistent_workers=True)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        taken = inputs_of(batches)
        assert len(taken) == len(batches)
        found += [row for batch in taken for row in batch]
    assert found == expected

    stopped, resumed = (StatefulDataLoader(dataset, batch_size=None) for _ in range(2))
    first = inputs_of(islice(stopped, 3))
    resumed.load_state_dict(stopped.state_dict())
    assert [row for (row,) in first + inputs_of(resumed)] == expected[len(loader) :]
    next(loader)
    with pytest.raises(mmbpe.UsageError, match="would repeat"):
        dataset.set_epoch(2)


def test_the_workers_of_the_last_release_go_on_in_turns(chats):
    loader = loader_of(chats)
    stopped, resumed = (
        StatefulDataLoader(loader.as_torch(), batch_size=None, num_workers=2) for _ in range(2)
    )
    state = stopped.state_dict()
    for worker, saved in enumerate(state["_snapshot"]["_worker_snapshots"].values()):
        old = {"loader": loader.state_dict(step=4 + worker), "stride": 4}
        saved["fetcher_state"]["dataset_iter_state"] = old
    resumed.load_state_dict(state)
    assert inputs_of(resumed) == [inputs.tolist() for inputs, _ in loader][4:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_needs_its_step_once_a_dataset_was_read(chats, workers):
    loader = loader_of(chats)
    dataset, start = loader.as_torch(), loader.state_dict()
    batches = inputs_of(DataLoader(dataset, batch_size=None, num_workers=workers))
    with pytest.raises(mmbpe.UsageError, match="step="):
        loader.state_dict()
    loader.load_state_dict(loader.state_dict(step=3))
    assert inputs_of(dataset) == batches[3:]
    loader.load_state_dict(start)
    assert loader.state_dict() == start


def test_a_loader_in_each_worker_is_refused(encode):
    class Wrapper(IterableDataset):
        def __iter__(self):
            yield next(loader)

    loader = loader_of(encode(texts=documents(1)))
    with pytest.raises(mmbpe.UsageError, match="as_torch"):
        next(iter(DataLoader(Wrapper(), batch_size=None, num_workers=2)))
    assert len(list(DataLoader(Wrapper(), batch_size=None, num_workers=1))) == 1


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("packing", [None, "documents"])
def test_a_row_whose_only_target_is_its_last_keeps_it(chats, packing):
    loader = loader_of(chats, batch_size=1, block_size=9, packing=packing, boundaries=True)
    moved = 0
    for batch, (inputs, targets, *_) in zip(loader.as_torch(), loader, strict=True):
        ids, labels, positions = (tensor[0].tolist() for tensor in batch.values())
        assert max(labels[1:]) >= 0 and positions[0] == 0
        assert all(after in (0, before + 1) for before, after in pairwise(positions))
        if (targets[0, :-1] == -100).all():
            moved += 1
            assert ids == [*inputs[0, 1:], targets[0, -1]] and labels == targets[0].tolist()
    assert moved
    assert all(item["labels"][1:].max() >= 0 for item in mmbpe.BlockDataset(chats, 9, as_dict=True))


def test_the_example_learns_and_a_packed_row_has_the_loss_of_its_conversations(chats):
    model = EXAMPLE["tiny_model"](chats.vocab_size)
    state = EXAMPLE["fine_tune"](model, chats, epochs=4).state
    steps = len(loader_of(chats, batch_size=4, block_size=512, packing="documents", epochs=4))
    losses = [entry["loss"] for entry in state.log_history if "loss" in entry]
    assert state.global_step == steps and losses[-1] < losses[0] - 1.5

    packed, alone = EXAMPLE["losses_of_a_row"](model, chats)
    assert len(alone) > 2 and packed == pytest.approx(sum(alone), rel=1e-5)
    model.config.use_cache = True  # the conversations then see each other, and that shows
    assert EXAMPLE["losses_of_a_row"](model, chats)[0] != pytest.approx(sum(alone), rel=1e-5)


@pytest.mark.parametrize("kind", ["blocks", "loader"])
def test_the_trainer_shifts_once(chats, tmp_path, kind):
    model = EXAMPLE["tiny_model"](chats.vocab_size)
    inputs, targets = map(torch.from_numpy, next(loader_of(chats, batch_size=4, shuffle=False)))
    logits = model(inputs).logits[:, :-1].flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, targets[:, :-1].flatten()).item()
    if kind == "blocks":
        size, blocks = 4, mmbpe.BlockDataset(chats, 256, as_dict=True)
        dataset = torch.utils.data.Subset(blocks, range(4))
    else:
        size, dataset = 2, loader_of(chats, shuffle=False, epochs=None).as_torch()
    arguments = TrainingArguments(
        tmp_path, per_device_train_batch_size=size, max_steps=1, save_strategy="no", use_cpu=True
    )
    loss = Trainer(model, arguments, train_dataset=dataset).train().training_loss
    assert loss == pytest.approx(expected, rel=1e-5)


def test_datasets_reads_a_parquet_export(chats, tmp_path):
    (path,) = export_cache(chats, "parquet", tmp_path / "chats.parquet")
    rows = datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path / "datasets")).to_dict()
    masks = [chats.loss_mask(number).astype(int).tolist() for number in range(len(chats))]
    assert rows == {"input_ids": ids_of(chats), "assistant_masks": masks}
