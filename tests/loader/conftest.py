import random

import pytest
import tokenizers
from cache.conftest import encode, masked, oracle, root, tokenizer, tokenizer_file

__all__ = ["encode", "masked", "oracle", "root", "tokenizer", "tokenizer_file"]


@pytest.fixture
def chats(encode, oracle, tmp_path):
    chatty = tokenizers.Tokenizer.from_str(oracle.to_str())
    chatty.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    chatty.save(str(tmp_path / "tokenizer.json"))
    rng, rows = random.Random(0), []
    for _ in range(120):
        turns = []
        for word in rng.choices(["red", "green", "blue"], k=rng.randint(1, 3)):
            turns.append({"role": "user", "content": f"Say {word}, {rng.randrange(999)}."})
            turns.append({"role": "assistant", "content": f"It is {word}."})
        rows.append({"messages": turns})
    return encode(
        texts=rows, tokenizer=tmp_path / "tokenizer.json", chat=True, chat_template="chatml"
    )
