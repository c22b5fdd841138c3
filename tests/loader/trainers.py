"""A real `Trainer` whose model notes its rows. Run as a script, this is one of two ranks."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import mmbpe

torch.set_num_threads(1)  # a model this small only waits for more


def loader_of(cache, **options):
    return mmbpe.Loader(cache, **{"batch_size": 1, "block_size": 16, "epochs": 1} | options)


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=500, num_hidden_layers=1, initializer_range=1.0, **sizes)
    return LlamaForCausalLM(config)


def trainer_of(folder, train=None, val=None, **options):
    usual = {"num_train_epochs": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), **usual | options)
    train, val = (loader and loader.as_torch() for loader in (train, val))
    return Trainer(tiny_model(), arguments, train_dataset=train, eval_dataset=val)


def rows_trained(trainer, resume=None):
    """Those with a label, in order."""
    seen = []

    def note(_model, _arguments, batch):
        seen.extend(batch["input_ids"][(batch["labels"] != -100).any(1)].tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(resume and str(resume))
    assert all(weights.isfinite().all() for weights in trainer.model.parameters())
    return seen


def _rank_results(cache, folder, rank):
    def train(loader, resume=None, **options):
        options = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"} | options
        return rows_trained(trainer_of(folder, loader, **options), resume)

    def evaluate(size):
        val = loader_of(cache, batch_size=4)
        return trainer_of(folder, None, val, per_device_eval_batch_size=size).evaluate()[
            "eval_loss"
        ]

    def own_loop(**options):
        batches = DataLoader(loader_of(cache, **options).as_torch(), batch_size=None, num_workers=1)
        return [batch["input_ids"][0].tolist() for batch in batches if batch["labels"].max() >= 0]

    def seeds():
        if rank == 0:
            loader_of(cache, rank=0, world_size=2, seed=1)
        torch.distributed.barrier()
        loader_of(cache, rank=rank, world_size=2, seed=1 + rank)

    saving = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
    checkpoint = folder / "checkpoint-14"
    jobs = {
        "two epochs": lambda: train(loader_of(cache), dataloader_num_workers=2, **saving),
        "resumed": lambda: train(loader_of(cache), checkpoint, num_train_epochs=2),
        "each reads": lambda: train(
            loader_of(cache, batch_size=3), accelerator_config={"dispatch_batches": False}
        ),
        "with rank": lambda: train(loader_of(cache, rank=rank, world_size=2)),
        "eval by rows": lambda: evaluate(1),
        "eval by batches": lambda: evaluate(8),
        "own loop": lambda: own_loop(rank=rank, world_size=2),
        "own loop without rank": own_loop,
        "seeds": seeds,
    }
    for name, job in jobs.items():
        try:
            yield name, job()
        except mmbpe.UsageError as error:
            yield name, str(error)
        torch.distributed.barrier()


if __name__ == "__main__":
    folder, rank = Path(sys.argv[2]), int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    results = dict(_rank_results(sys.argv[1], folder, rank))
    (folder / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
