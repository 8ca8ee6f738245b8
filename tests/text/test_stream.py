import random

import pytest

from tp_engine.frontend.text import Detokenizer


def deltas(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def byte_tokens(tokenizer, text):
    by_bytes = {tokenizer.piece_bytes(id): id for id in range(tokenizer.vocab_size)}
    return [by_bytes[bytes([byte])] for byte in text.encode()]


def test_deltas_join_up_to_the_text_before_the_first_stop(tokenizer, reference):
    rng, words = random.Random(0), ["a", "a", "b", " ", " the", "\n", "é", "€", "🙂"]
    prompt = tokenizer.encode("Say")

    def text_of(ids):
        return reference.decode(prompt + ids, skip_special_tokens=True).removeprefix("Say").rstrip("\ufffd")

    for _ in range(300):
        ids = tokenizer.encode("".join(rng.choices(words, k=20)), False)
        ids.insert(rng.randrange(len(ids)), 2)
        stops = tuple("".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(rng.randint(0, 3)))
        # Generation ends with the first token after which the text holds a stop string.
        texts = [text_of(ids[:count]) for count in range(1, len(ids) + 1)]
        text = next((text for text in texts if any(stop in text for stop in stops)), texts[-1])
        cuts = [text.index(stop) for stop in stops if stop in text]
        stream = Detokenizer(tokenizer, prompt, stops)
        assert "".join(deltas(stream, ids)) == text[: min(cuts, default=None)]
        assert stream.stopped == bool(cuts)


def test_arbitrary_ids_stream_as_they_decode(tokenizer):
    ids = random.Random(0).choices(range(tokenizer.vocab_size + 20), k=3000)
    assert "".join(deltas(Detokenizer(tokenizer, [1]), ids)) == tokenizer.decode(ids)


def test_text_is_held_back_only_while_it_must_be(tokenizer):
    ids = byte_tokens(tokenizer, "xEN€E")
    assert deltas(Detokenizer(tokenizer, [], ("END",)), ids) == ["x", "", "", "", "", "EN€", "", "E"]


def test_a_leading_space_survives_after_a_prompt_but_does_not_open_a_text(tokenizer):
    prompt, whole = tokenizer.encode("in"), tokenizer.encode("in the name")
    assert "".join(deltas(Detokenizer(tokenizer, prompt), whole[len(prompt) :])) == " the name"
    assert "".join(deltas(Detokenizer(tokenizer, whole[:1]), whole[1:])) == "in the name"


def run(tokenizer, stops, **settings):
    """The model goes on with ` there`, the special token `</s>`, and `user again`."""
    prompt = tokenizer.encode("Hello")
    there = tokenizer.encode("Hello there")[len(prompt) :]
    ids = [*there, 2, *byte_tokens(tokenizer, "user again")]
    detokenizer = Detokenizer(tokenizer, prompt, stops, **settings)
    return "".join(deltas(detokenizer, ids)), detokenizer.stop_reason


@pytest.mark.parametrize(
    ("stops", "text", "reason"),
    [
        (("</s>",), " there", "</s>"),
        (("</s>user",), " there", "</s>user"),
        (("re</s>u", "user"), " the", "re</s>u"),
        (("</s>other", "reus"), " the", "reus"),
        (("</s>other",), " thereuser again", None),
        (("/", "s>user", "there</"), " thereuser again", None),
    ],
)
def test_a_stop_string_may_spell_a_whole_special_token(tokenizer, stops, text, reason):
    assert run(tokenizer, stops) == (text, reason)


def test_a_stop_string_that_names_a_special_token_also_matches_its_letters(tokenizer):
    ids = byte_tokens(tokenizer, "a<s>")
    assert "".join(deltas(Detokenizer(tokenizer, [], ("<s>",)), ids)) == "a"


def test_special_tokens_and_the_stop_string_are_shown_on_request(tokenizer):
    assert run(tokenizer, (), skip_special_tokens=False) == (" there</s>user again", None)
    assert run(tokenizer, (), shown_ids={2}) == (" there</s>user again", None)
    assert run(tokenizer, ("/",), skip_special_tokens=False) == (" there<", "/")
    assert run(tokenizer, ("ser",), include_stop_str_in_output=True) == (" thereuser", "ser")


def test_the_first_min_tokens_complete_no_stop_string(tokenizer):
    ids = byte_tokens(tokenizer, "ab-ab-ab")
    for min_tokens, text in ((1, ""), (2, "ab-"), (4, "ab-"), (5, "ab-ab-"), (8, "ab-ab-ab")):
        assert "".join(deltas(Detokenizer(tokenizer, [], ("ab",), min_tokens=min_tokens), ids)) == text
