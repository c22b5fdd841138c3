"""Fine-tune a tiny Llama on packed conversations through transformers' Trainer, on the CPU.

python examples/fine_tune_on_chats.py "$(mmbpe encode chats.jsonl -t tok --chat)"
"""

import argparse
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import mmbpe

BLOCK_SIZE, BATCH_SIZE = 512, 4


def tiny_model(vocab_size: int) -> LlamaForCausalLM:
    """For a real run, take `AutoModelForCausalLM.from_pretrained(name, use_cache=False)`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    # With a key-value cache, transformers would let a row's conversations see each other.
    settings = {"vocab_size": vocab_size, "num_hidden_layers": 2, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig.from_dict(sizes | settings))


def fine_tune(model: LlamaForCausalLM, cache: mmbpe.TokenCache, epochs: int) -> Trainer:
    loader = mmbpe.Loader(
        [cache], batch_size=BATCH_SIZE, block_size=BLOCK_SIZE, packing="documents", epochs=epochs
    )
    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            per_device_train_batch_size=1,  # one batch of the loader
            num_train_epochs=1,  # times the loader's epochs
            learning_rate=1e-2,
            logging_steps=5,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = Trainer(model, arguments, train_dataset=loader.as_torch())
        trainer.train()
    return trainer


@torch.no_grad()
def summed_loss(model: LlamaForCausalLM, batch: dict[str, torch.Tensor]) -> float:
    return float(model(**batch, num_items_in_batch=1).loss)


def losses_of_a_row(model: LlamaForCausalLM, cache: mmbpe.TokenCache) -> tuple[float, list[float]]:
    """The loss of a packed row, and that of each of its conversations taken alone."""
    loader = mmbpe.Loader([cache], batch_size=1, block_size=BLOCK_SIZE, packing="documents")
    for step, batch in zip(range(loader.blocks_per_epoch), loader.as_torch(), strict=False):
        numbers = [number for _, number in loader.explain(step)[0]]
        if len(numbers) > 1 and all(len(cache[number]) <= BLOCK_SIZE for number in numbers):
            alone = []
            for number in numbers:
                ids = torch.tensor([cache[number].tolist()])
                labels = ids.where(torch.tensor(cache.loss_mask(number)), -100)
                alone.append(summed_loss(model, {"input_ids": ids, "labels": labels}))
            return summed_loss(model, batch), alone
    raise SystemExit("No row holds several whole conversations. Raise BLOCK_SIZE.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a tiny model on packed conversations.")
    parser.add_argument("cache", help="the path that `mmbpe encode --chat` printed")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    chats = mmbpe.TokenCache.open(options.cache)
    llama = tiny_model(chats.vocab_size)
    fine_tune(llama, chats, options.epochs)
    packed, alone = losses_of_a_row(llama, chats)
    print(f"loss of a packed row: {packed:.4f}")
    print(f"of its {len(alone)} conversations, one at a time: {sum(alone):.4f}")
