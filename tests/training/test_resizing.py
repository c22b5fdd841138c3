"""The recipe of docs/pruning.md, on SmolLM2 itself. Skipped where that cannot be fetched."""

import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support import real_texts

import mmbpe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = Path(__file__).parents[2] / "docs/pruning.md"


def test_smollm2_keeps_its_logits_when_grown_and_pruned(tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        hf_hub_download(SMOL, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{SMOL} cannot be fetched: {error}")
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/code.txt").write_text("".join(real_texts(10)) + " привет" * 500, encoding="utf-8")
    (recipe,) = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    with pytest.warns(mmbpe.DataWarning, match="no token for some bytes"):
        exec(recipe, {})

    def loaded(name):
        """Its tokens, their embeddings, and their logits after a chat that no change cuts anew."""
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        assert model.generation_config.eos_token_id == tokenizer.eos_token_id
        assert model.config.vocab_size == len(tokenizer)
        chat = [{"role": "system", "content": "a file"}, {"role": "user", "content": "the name"}]
        with torch.no_grad():
            logits = model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits[0, -1]
        return tokenizer, model.get_input_embeddings().weight.detach(), logits

    base, base_rows, base_logits = loaded(SMOL)
    old_ids = base.get_vocab()
    for name, size in ("grown", len(base) + 1000), ("pruned", 20_000):
        tokenizer, rows, logits = loaded(name)
        assert len(tokenizer) == size
        shared = [(id_, old_ids[t]) for t, id_ in tokenizer.get_vocab().items() if t in old_ids]
        new, old = map(list, zip(*shared, strict=True))
        assert len(new) > 18_000 and torch.equal(rows[new], base_rows[old])
        assert torch.allclose(logits[new], base_logits[old], atol=1e-3)
        (greeting,), parts = tokenizer.encode(" привет"), base.encode(" привет")
        assert torch.allclose(rows[greeting], base_rows[parts].mean(0), atol=4e-3)
