import random

import pytest
from support import real_texts


@pytest.fixture(scope="session")
def large_text(tmp_path_factory):
    """One file of three pieces, which is enough work for two workers."""
    rng = random.Random(0)
    path = tmp_path_factory.mktemp("corpus") / "large.txt"
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < 17 << 20:
            made_up = " ".join("".join(rng.choices("etaoinsh", k=7)) for _ in range(50))
            file.write(f"{rng.choice(real_texts())}{made_up}<|endoftext|>")
    return path
