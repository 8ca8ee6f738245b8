"""Reading the folders of EAGLE-3 and DFlash drafters, and refusing those that do not fit their model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.aux_drafters import DFlash, Eagle3
from tests.tiny import tiny_model
from tp_engine.checkpoints.fingerprints import files_of
from tp_engine.config import EngineOptions
from tp_engine.declarations.offload import Offload
from tp_engine.declarations.shard import Shard
from tp_engine.errors import InputError
from tp_engine.frontend.models import resolve
from tp_engine.planner.fit import Fitter
from tp_engine.planner.footprint import Device


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    model = tiny_model(root / "model", num_hidden_layers=6)
    return {
        "model": model,
        "eagle3": Eagle3(model).save_as_speculators(root / "eagle3"),
        "dflash": DFlash(model, [0, 3]).save_as_the_authors(root / "dflash"),
    }


def resolved(folders, drafter, ranks=1, **options):
    given = EngineOptions(model=str(folders["model"]), draft_model=str(drafter), **options)
    return resolve(given, ranks)


def changed(folder, to, config=(), tensors=()):
    """Copy a drafter with other settings and tensors. None removes a tensor."""
    shutil.copytree(folder, to)
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | dict(config)))
    kept = load_file(folder / "model.safetensors") | dict(tensors)
    save_file({name: it for name, it in kept.items() if it is not None}, to / "model.safetensors")
    return to


@pytest.mark.parametrize(("method", "aux_layers"), [("eagle3", (2, 3, 3)), ("dflash", (1, 4))])
def test_the_method_is_found_from_the_config_and_the_files_are_watched(folders, method, aux_layers):
    options, spec, draft = resolved(folders, folders[method])
    assert (options.speculative, spec.arch.drafter.aux_layers, draft) == (method, aux_layers, None)
    assert folders[method] / "model.safetensors" in files_of(spec)


def test_a_copy_of_the_models_embedding_is_not_loaded(folders, tmp_path):
    own = changed(folders["eagle3"], tmp_path / "own", tensors={"embed_tokens.weight": torch.ones(301, 96)})
    assert resolved(folders, own)[1].arch.drafter.has_embedding
    assert not resolved(folders, folders["eagle3"])[1].arch.drafter.has_embedding


@pytest.mark.parametrize(
    ("config", "windows", "causal"),
    [
        ({}, [0, 0], [False, False]),
        ({"layer_types": ["sliding_attention", "full_attention"]}, [9, 0], [True, False]),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window_non_causal": True}, [9, 9], [False] * 2),
        ({"use_swa": True, "swa_window_size": 5}, [5, 5], [False, False]),
        ({"is_causal": True}, [0, 0], [True, True]),
    ],
)
def test_dflash_windows_are_causal_unless_the_config_says_not(folders, tmp_path, config, windows, causal):
    config = {"use_sliding_window": True, "sliding_window": 9} | config
    attentions = resolved(folders, changed(folders["dflash"], tmp_path / "it", config))[
        1
    ].arch.draft_attentions
    assert ([it.window for it in attentions], [it.is_causal for it in attentions]) == (windows, causal)


@pytest.mark.parametrize(
    ("method", "config", "tensors", "named"),
    [
        ("dflash", {"hidden_size": 192}, {}, "hidden size is 192, and the model's 96"),
        ("dflash", {"vocab_size": 5000}, {}, "vocabulary has 5000 ids"),
        ("dflash", {"block_size": None}, {}, "needs block_size"),
        ("dflash", {"block_size": "16"}, {}, "block_size"),
        (
            "dflash",
            {"dflash_config": {"mask_token_id": 301, "target_layer_ids": [0, 3]}},
            {},
            "mask_token_id",
        ),
        ("dflash", {"dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 6]}}, {}, "has 6 layers"),
        ("dflash", {"dflash_config": []}, {}, "must be an object"),
        ("dflash", {"attention_value_scale": 0.5}, {}, "attention_value_scale"),
        ("dflash", {}, {"markov_head.weight": torch.ones(3)}, "left-over tensors: markov_head"),
        ("eagle3", {"speculators_model_type": "dspark"}, {}, "drafter for dspark"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, {}, r"fc.weight.* shape \[96, 288\]"),
        ("eagle3", {"fc_norm": True}, {}, "lacks tensors: .*fc_norm.0"),
        ("eagle3", {}, {"d2t": None}, "lacks tensors: .*d2t"),
        ("eagle3", {}, {"d2t": torch.full((200,), 102)}, "distinct ids below 301"),
        ("eagle3", {}, {"d2t": torch.zeros(200)}, "vector of integers"),
    ],
)
def test_a_drafter_that_cannot_run_is_refused_by_name(folders, tmp_path, method, config, tensors, named):
    with pytest.raises(InputError, match=named):
        resolved(folders, changed(folders[method], tmp_path / "it", config, tensors))


@pytest.mark.parametrize(
    ("ranks", "options", "named"),
    [
        (1, {"speculative": "eagle3"}, "Give --speculative dflash"),
        (2, {"pp_size": 2}, "pp_size above 1"),
        (5, {}, "the drafter has 4 query heads"),
        (1, {"num_draft_tokens": 6}, "at most 5 drafts"),
    ],
)
def test_options_that_do_not_suit_the_drafter_are_refused(folders, ranks, options, named):
    with pytest.raises(InputError, match=named):
        resolved(folders, folders["dflash"], ranks, **options)


def test_a_drafter_needs_a_model_and_the_method_a_drafter(folders):
    with pytest.raises(InputError, match="cannot run alone"):
        resolve(EngineOptions(model=str(folders["eagle3"])), 1)
    with pytest.raises(InputError, match="speculative dflash needs a draft_model"):
        EngineOptions(model=str(folders["model"]), speculative="dflash")


def test_a_16_bit_models_drafter_is_rounded_to_int8_apart_from_fc(folders):
    _, spec, _ = resolved(folders, folders["eagle3"], dtype="bfloat16")
    bits = {it.name: it.format.bits for it in Shard(spec.arch, spec.precision).weights}
    assert [bits[name] for name in ("layers.5.qkv", "head", "draft.fc")] == [16, 16, 16]
    assert [bits[name] for name in ("layers.6.qkv", "layers.6.down", "draft.head")] == [8, 8, 8]


@pytest.mark.parametrize(("method", "layers"), [("eagle3", 1), ("dflash", 2)])
def test_the_plan_counts_a_drafters_weights_and_keys(folders, method, layers):
    def footprint(options, spec, _):
        fitter = Fitter(spec, None, options, [Device("cpu", 2**30, 2**30)])
        limits = fitter.fit().limits
        return fitter.ranks[0].tensors(limits, Offload())["weights"], fitter.ranks[0].page_bytes(
            limits
        ) / limits.page_size

    weights, token_bytes = footprint(*resolved(folders, folders[method]))
    plain_weights, plain_token_bytes = footprint(*resolve(EngineOptions(model=str(folders["model"])), 1))
    tensors = load_file(folders[method] / "model.safetensors")
    stored = sum(
        4 * it.numel() for name, it in tensors.items() if not name.startswith(("verifier", "embed", "t2d"))
    )
    assert stored <= weights - plain_weights <= 1.2 * stored  # The CPU pads its matrices to whole panels.
    assert token_bytes - plain_token_bytes == layers * 2 * 2 * 24 * 4
