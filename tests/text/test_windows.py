"""A long text is tokenized in windows, and gets the tokens that it has as a whole."""

import random
from pydoc_data.topics import topics

import pytest

PARTS = ["a", "ab", " ", "\n", "=", "7", "😀", "สวัสดี", "<s>", "the ", topics["execmodel"][:400]]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("tp_engine.frontend.text.windows.WINDOW_CHARACTERS", 1024)
    monkeypatch.setattr("tp_engine.frontend.text.windows.OVERLAP_CHARACTERS", 256)


def text_with_runs(seed):
    """Some of its runs are longer than a window, so their tokens depend on where they began."""
    rng = random.Random(seed)
    parts = rng.choices(PARTS, k=12)
    return "".join(part * (rng.choice([3, 50, 1500]) // len(part) + rng.randint(1, 4)) for part in parts)


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_the_windows_give_the_ids_and_offsets_of_the_whole(
    tokenizer, reference, add_special_tokens, monkeypatch
):
    texts = ["x" + text_with_runs(seed) for seed in range(12)]
    assert sum(len(list(tokenizer.encode_in_runs(text))) for text in texts) > 3 * len(texts)
    offsets = [tokenizer.text_offsets(text, add_special_tokens) for text in texts]
    for text in texts:
        expected = reference.encode(text, add_special_tokens=add_special_tokens)
        assert tokenizer.encode(text, add_special_tokens) == expected
    monkeypatch.setattr("tp_engine.frontend.text.windows.WINDOW_CHARACTERS", 10**9)
    assert offsets == [tokenizer.text_offsets(text, add_special_tokens) for text in texts]
