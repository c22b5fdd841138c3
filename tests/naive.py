"""BPE as its definition reads: recount everything for each merge. The reference for the tests."""

from collections import Counter
from itertools import pairwise

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_ALPHABET = [bytes([byte]) for byte in PRINTABLE + sorted({*range(256)} - {*PRINTABLE})]


def merge_pair(tokens, pair):
    """`a a a` with the pair `a a` gives `aa a`."""
    merged = []
    for token in tokens:
        if merged and (merged[-1], token) == pair:
            merged[-1] += token
        else:
            merged.append(token)
    return merged


def units_of(word, characters):
    """The bytes of a word or, given an alphabet, its characters with None for one outside it."""
    if characters is None:
        return [bytes([byte]) for byte in word.encode()]
    return [char.encode() if char in characters else None for char in word]


def encode_word(word, merges):
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    tokens = units_of(word, None)
    while pairs := [pair for pair in pairwise(tokens) if pair in ranks]:
        tokens = merge_pair(tokens, min(pairs, key=ranks.get))
    return tokens


def alphabet_of(counts, size=None):
    characters = Counter()
    for word, count in counts.items():
        for char in word:
            characters[char] += count
    return sorted(sorted(characters, key=lambda char: (-characters[char], char))[:size])


def train(
    counts,
    most_merges,
    *,
    characters=None,
    base=(),
    taken=(),
    min_frequency=0,
    max_token_bytes=None,
    max_token_words=None,
    forbid=(),
    keeps=bool,
    choosers=None,
):
    """The merges that follow `base`, as pairs of bytes, and their counts.

    Only a token that `keeps` accepts is learned. With `choosers`, `counts` is a list of texts, and
    `choosers(merges so far, each text's tokens)` lists the sets of texts that may choose, in turn.
    """
    order = BYTE_ALPHABET if characters is None else [char.encode() for char in characters]
    ids = {token: index for index, token in enumerate(order)}
    texts = [
        [(units_of(word, characters), count) for word, count in text.items()]
        for text in (counts if choosers else [counts])
    ]

    def apply(pair):
        ids[b"".join(pair)] = len(ids)
        for words in texts:
            words[:] = [(merge_pair(tokens, pair), count) for tokens, count in words]

    def allowed(pair):
        if None in pair:
            return False
        token = b"".join(pair)
        return (
            token not in ids
            and token not in taken
            and keeps(token)
            and len(token) <= (max_token_bytes or len(token))
            and sum(map(bool, token.split(b" "))) <= (max_token_words or len(token))
            and not any(text.encode() in token for text in forbid)
        )

    for pair in base:
        apply(pair)
    merges, merge_counts = [], []
    while len(merges) < most_merges:
        sizes = [sum(len(tokens) * count for tokens, count in words) for words in texts]
        for chosen in choosers(len(merges), sizes) if choosers else [[0]]:
            pairs = Counter()
            for tokens, count in (word for number in chosen for word in texts[number]):
                for pair in pairwise(tokens):
                    pairs[pair] += count
            if candidates := [p for p in pairs if pairs[p] >= min_frequency and allowed(p)]:
                break
        else:
            break
        best = min(candidates, key=lambda pair: (-pairs[pair], ids[pair[0]], ids[pair[1]]))
        merges.append(best)
        merge_counts.append(pairs[best])
        apply(best)
    return merges, merge_counts


def train_for_parity(languages, most_merges, *, targets=None, dev=(), global_merges=0, **options):
    """Each merge is the best pair of the worst language that has one.

    The languages whose `dev` is None choose together, as often as their share of the bytes says.
    """
    numbers = range(len(languages))
    sizes = [sum(len(word.encode()) * n for word, n in counts.items()) for counts in languages]

    def choosers(merges, tokens):
        if merges < global_merges:
            return [numbers]
        if dev:
            rest = [n for n in numbers if dev[n] is None]
            worst_first = sorted(numbers, key=lambda n: -tokens[len(languages) + n])
            fair = [[n] for n in worst_first if n not in rest]
            before, after = (
                (merges - global_merges + step) * sum(sizes[n] for n in rest) // sum(sizes)
                for step in (0, 1)
            )
            return [rest, *fair] if after > before else [*fair, rest]
        rates = [sizes[n] / tokens[n] / (targets[n] if targets else 1) for n in numbers]
        return [[n] for n in sorted(numbers, key=rates.__getitem__)]

    return train(
        [*languages, *(text or {} for text in dev)], most_merges, choosers=choosers, **options
    )[0]
