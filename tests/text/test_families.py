"""Every family's tokenizer gives the ids that transformers gives for the same published folder."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests.checkpoints.reference import edit_json
from tests.text.folders import load
from tests.tiny import FAMILIES, tiny_config
from tp_engine.checkpoints.native.convert import convert
from tp_engine.checkpoints.overrides import Overrides
from tp_engine.checkpoints.resolve import resolve_model
from tp_engine.checkpoints.tokenizers.files import RESOLVED_AS
from tp_engine.frontend.text import load_tokenizer
from tp_engine.models import registry

THAI = "สวัสดีครับ วันนี้อากาศดีมาก"
TEXTS = [
    THAI,
    "नमस्ते दुनिया, आप कैसे हैं?",
    "বাংলা ভাষা, தமிழ் மொழி, ភាសាខ្មែរ",
    "مَرْحَبًا بِالْعَالَم שָׁלוֹם",
    "今天天气很好。日本語のテキスト 한국어 문장",
    "Привет, мир! Γειά σου κόσμε",  # noqa: RUF001
    "Tiếng Việt, cafe\u0301 and café 👩‍👩‍👧 🙂",
    " I'LL pay 1234567.89\r\n\r\n\tfor CamelCase/paths  ",
]
# Keywords for `tiny_config`, by model_type.
CONFIGS = {it.get("family", "llama"): it for it in FAMILIES.values()}
# The classes that published folders name. transformers rebuilds the rules of some, whatever the file says.
CLASSES = ("Qwen2Tokenizer", "PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizerFast", None)


@pytest.fixture(scope="module")
def vocabulary():
    """A BPE whose merges span whole lines, so that each way of splitting a text gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=as_bytes.alphabet(), special_tokens=["<unk>"], show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.normalizer = normalizers.NFKC()
    by_spaces = pre_tokenizers.Split(Regex(r" ?\S+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([by_spaces, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def publish(folder, vocabulary, model_type, tokenizer_class="Qwen2Tokenizer"):
    family = registry.ALIASES.get(model_type, model_type)
    tiny_config(**CONFIGS.get(family, {"family": family})).save_pretrained(folder)
    edit_json(folder / "config.json", model_type=model_type)
    vocabulary.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": tokenizer_class} if tokenizer_class else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def ids_of(tokenizer):
    return [tokenizer.encode(text) for text in TEXTS]


@pytest.mark.parametrize("model_type", [*registry.FAMILIES, *registry.WRAPPERS, *registry.ALIASES])
def test_ids_equal_those_of_transformers_in_many_scripts(tmp_path, vocabulary, model_type):
    for tokenizer_class in CLASSES:
        folder = publish(tmp_path, vocabulary, model_type, tokenizer_class)
        assert ids_of(load(folder)) == ids_of(AutoTokenizer.from_pretrained(folder)), tokenizer_class


def test_the_class_that_config_json_names_is_used(tmp_path, vocabulary):
    folder = publish(tmp_path, vocabulary, "llama", tokenizer_class=None)
    as_in_the_file = ids_of(load(folder))
    edit_json(folder / "config.json", tokenizer_class="Qwen2Tokenizer")
    assert ids_of(load(folder)) == ids_of(AutoTokenizer.from_pretrained(folder)) != as_in_the_file


def test_a_tokenizer_folder_with_no_config_follows_the_published_type(tmp_path, vocabulary):
    model = publish(tmp_path / "model", vocabulary, "qwen3_5")
    bare = publish(tmp_path / "bare", vocabulary, "qwen3_5")
    (bare / "config.json").unlink()
    spec = resolve_model(str(model), random_weights=True, overrides=Overrides(tokenizer=str(bare)))
    assert ids_of(load_tokenizer(spec)) == ids_of(AutoTokenizer.from_pretrained(model))


def test_a_qwen3_5_checkpoint_with_the_rule_of_qwen2_is_mended_as_it_loads(tmp_path, vocabulary):
    right = AutoTokenizer.from_pretrained(publish(tmp_path / "wrapper", vocabulary, "qwen3_5"))
    wrong = AutoTokenizer.from_pretrained(publish(tmp_path / "qwen2", vocabulary, "qwen2"))
    assert len(right.encode(THAI)) < len(wrong.encode(THAI))

    old = tmp_path / "old"
    convert(resolve_model(str(tmp_path / "wrapper"), random_weights=True), old)
    (old / "tokenizer.json").write_text(wrong.backend_tokenizer.to_str())
    assert ids_of(load(old)) == ids_of(wrong)  # Today's converter says what it asked for, and is believed.
    settings = json.loads((old / "tokenizer_config.json").read_text())
    del settings[RESOLVED_AS]
    (old / "tokenizer_config.json").write_text(json.dumps(settings))

    convert(resolve_model(str(old)), tmp_path / "again")
    assert ids_of(load(old)) == ids_of(load(tmp_path / "again")) == ids_of(right)
