"""Unigram training as docs/unigram.md defines it, on dicts and in logarithms."""

import math
from collections import Counter
from itertools import pairwise

import naive


def log_sum(terms):
    most = max(terms)
    return most + math.log(sum(math.exp(term - most) for term in terms))


def edges_of(word, scores):
    """Each place where a piece stands in a word. Both are tuples of symbols."""
    longest = max(map(len, scores))
    spans = (
        (s, e) for s in range(len(word)) for e in range(s + 1, min(s + longest, len(word)) + 1)
    )
    return [(start, end) for start, end in spans if word[start:end] in scores]


def prefix_sums(word, scores):
    """By place, the log probability of all spellings of the word up to there."""
    terms = [[0.0], *([] for _ in word)]
    for start, end in edges_of(word, scores):
        terms[end].append(log_sum(terms[start]) + scores[word[start:end]])
    return [log_sum(some) for some in terms]


def expected_uses(counts, scores):
    uses, mirrored = Counter(), {piece[::-1]: score for piece, score in scores.items()}
    for word, count in counts.items():
        before, after = prefix_sums(word, scores), prefix_sums(word[::-1], mirrored)[::-1]
        for start, end in edges_of(word, scores):
            chance = math.exp(before[start] + scores[word[start:end]] + after[end] - before[-1])
            uses[word[start:end]] += count * math.floor(chance * 65536 + 0.5) / 65536
    return uses


def seed_of(words, merges):
    """Each merged token with its count when it was merged, and each symbol with its highest."""
    uses, tokens = Counter(), {word: [(symbol,) for symbol in word] for word in words}
    for pair in merges:
        places = {word: list(pairwise(row)).count(pair) for word, row in tokens.items()}
        uses[pair[0] + pair[1]] = count = sum(words[word] * places[word] for word in words)
        for part in pair:
            if len(part) == 1:
                uses[part] = max(uses[part], count)
        tokens |= {word: naive.merge_pair(tokens[word], pair) for word in words if places[word]}
    return uses


def train(words, symbols, merges, wanted, fits):
    """The scores of the `symbols` and of `wanted` longer pieces, of those that `fits`."""

    def scores_of(pieces):
        floored = {piece: max(uses[piece], 0.5) for piece in [*symbols, *pieces]}
        total = sum(floored.values())
        return {piece: math.log(count / total) for piece, count in floored.items()}

    def loss(piece):
        parts = {piece[s:e] for s in range(len(piece)) for e in range(s + 1, len(piece) + 1)}
        others = {part: scores[part] for part in parts - {piece} if part in scores}
        split = prefix_sums(piece, others)[-1]
        return uses[piece] * (log_sum([scores[piece], split]) - split)

    uses = seed_of(words, merges)
    kept = [left + right for left, right in merges if fits(left + right)]
    while len(kept) > wanted:
        uses = expected_uses(words, scores_of(kept))
        scores = scores_of(kept)
        best = set(sorted(kept, key=loss, reverse=True)[: max(len(kept) * 70 // 100, wanted)])
        kept = [piece for piece in kept if piece in best]
    for _ in range(2):
        uses = expected_uses(words, scores_of(kept))
    return scores_of(kept)
