"""Penalties, biases and bans that are kept token by token, against counting the whole context each time."""

from array import array
from random import Random

import numpy as np

from tp_engine.messages import Request, RequestParams
from tp_engine.scheduler.edits import BANNED, Bias, LogitEditor

VOCAB = 12


def naive_edits(request, text):
    """Dense penalties and addends, for the token after `text`."""
    params = request.params
    output = text[request.prompt_len :]
    penalties = np.ones(VOCAB, np.float32)
    penalties[text] = params.repetition_penalty
    counts = np.bincount(np.array(output, int), minlength=VOCAB)
    addends = (-params.frequency_penalty * counts - params.presence_penalty * (counts > 0)).astype(np.float32)
    for id, bias in params.logit_bias.items():
        addends[id] += np.float32(bias)
    if len(output) < params.min_tokens:
        addends[list(request.stop_ids)] = BANNED
    for id in range(VOCAB):
        if any([*output, id][-len(word) :] == word for word in request.bad_words):
            addends[id] = BANNED
    return penalties.tolist(), addends.tolist()


def dense(edits):
    assert len(set(edits.ids)) == len(edits.ids)
    penalties = np.ones(VOCAB, np.float32)
    addends = np.zeros(VOCAB, np.float32)
    penalties[edits.ids] = edits.penalties
    addends[edits.ids] = edits.addends
    return penalties.tolist(), addends.tolist()


def test_edits_are_those_of_counting_afresh_to_the_bit():
    for seed in range(60):
        random = Random(seed)

        def some(low, high, random=random):
            return random.choices(range(VOCAB), k=random.randint(low, high))

        params = RequestParams(
            repetition_penalty=random.choice([1, 1.3]),
            frequency_penalty=random.choice([0, 0.3]),
            presence_penalty=random.choice([0, -0.7]),
            logit_bias={id: random.uniform(-5, 5) for id in some(0, 3)},
            min_tokens=random.choice([0, 6]),
        )
        prompt = some(1, 5)
        bad_words = [some(1, 3) for _ in range(random.choice([0, 20]))]
        request = Request(0, prompt, len(prompt), 100, params, 0, frozenset(some(1, 3)), bad_words=bad_words)
        tokens = array("i", prompt + some(0, 3))  # It may have been resumed.
        editor = LogitEditor(request, Bias(params.logit_bias), tokens)
        for _ in range(12):
            drafts = some(0, 3)
            rows = [drafts[:count] for count in range(len(drafts) + 1)]
            edits = [editor.edits(tokens, row, len(tokens) + len(row)) for row in rows]
            assert list(map(dense, edits)) == [naive_edits(request, [*tokens, *row]) for row in rows], seed
            tokens.extend(some(0, 3))


def test_a_step_reads_only_the_new_tokens():
    class Unreadable:
        """Stands for a long context, of which only the end can be read."""

        def __len__(self):
            return 32_001

        def __getitem__(self, span):
            assert span.start >= 32_000
            return array("i", [7])

    params = RequestParams(repetition_penalty=1.1, frequency_penalty=1)
    request = Request(0, [5] * 32_000, 32_000, 40_000, params, 0)
    editor = LogitEditor(request, Bias({}), array("i", request.tokens))
    edits = editor.edits(Unreadable(), [], 32_001)
    assert (edits.ids.tolist(), edits.addends.tolist()) == ([5, 7], [0, -1])
