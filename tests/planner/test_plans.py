"""Plans for well-known models, as `tp-engine plan` gives them."""

import re

import pytest

from tests.planner.conftest import SHAPES
from tp_engine.entrypoints.cli.main import main

GIB, MIB = 2**30, 2**20


def test_gemma_2_9b_fits_below_its_weights_by_offloading(plan):
    result = plan("gemma-2-9b", "--quantization int4 --device_memory 4762MiB")
    (rank,) = result["ranks"]
    assert result["fits"]
    assert result["kv_tokens"] >= result["max_seq_len"] >= 2048
    assert rank["total_bytes"] <= 4762 * MIB
    assert rank["offloaded_bytes"] > 0
    assert rank["weights_bytes"] + rank["offloaded_bytes"] == pytest.approx(5468 * MIB, rel=0.005)


@pytest.mark.parametrize(("memory", "batch"), [("48GiB", 256), ("80GiB", 1024)])
def test_a_large_card_gets_a_batch_of_1024_unless_the_user_chooses(plan, memory, batch):
    flags = f"--device cuda --device_memory {memory}"
    assert plan("llama-3.1-8b", flags)["max_batch_size"] == batch
    assert plan("llama-3.1-8b", f"{flags} --max_batch_size 300")["max_batch_size"] == 300


def test_a_large_vocabulary_needs_no_large_buffer(plan):
    result = plan("qwen1.5-1.8b", "--quantization int4 --device_memory 16739180544 --max_num_tokens 4096")
    assert (result["fits"], result["max_num_tokens"]) == (True, 4096)
    assert result["ranks"][0]["activation_bytes"] < GIB


def test_kv_cache_memory_bytes_sizes_the_pool_and_never_causes_offload(plan, capsys):
    bytes_a_token = 32 * 2 * 8 * 128 * 2  # Layers, K and V, heads, their width, and 16 bits.
    for size, context in ((4 * GIB, 8192), (GIB // 8, 1024)):
        result = plan("llama-3-8b", f"--device_memory 80GiB --kv-cache-memory-bytes {size}")
        assert (result["kv_tokens"], result["max_seq_len"]) == (size // bytes_a_token, context)
        assert result["fits"] and not result["ranks"][0]["offloaded_bytes"]
    (advice,) = plan("llama-3-8b", "--device_memory 24GiB --kv-cache-memory-bytes 20G")["advice"]
    assert "less than kv_cache_memory_bytes" in advice
    flags = ["--kv-cache-memory-bytes", "128M", "--max-model-len", "2048"]
    assert main(["plan", str(SHAPES / "llama-3-8b"), *flags]) == 2
    assert "holds a context of only" in capsys.readouterr().err


def test_vicuna_13b_fits_on_two_cards_and_is_told_why_one_must_offload(plan):
    two, one = (plan("vicuna-13b", f"--device_memory 24GiB --tp_size {size}") for size in (2, 1))
    assert (two["fits"], two["max_seq_len"], two["advice"]) == (True, 4096, [])
    assert sum(rank["weights_bytes"] for rank in two["ranks"]) == pytest.approx(2 * 13_015_864_320, rel=0.001)
    assert "more than the 24.00 GiB available" in " ".join(one["advice"])
    assert any(advice.startswith("--tp_size 2 fits with no layer offloaded") for advice in one["advice"])


def test_the_step_shrinks_first_then_the_context_and_offload_comes_last(plan):
    plans = [plan("llama-3-8b", f"--device_memory {size}MiB") for size in (24_000, 17_500, 16_700, 12_000)]
    roomy, tight, shorter, offloaded = plans
    assert roomy["max_seq_len"] == tight["max_seq_len"] == 8192 > shorter["max_seq_len"] >= 2048
    assert roomy["max_num_tokens"] > tight["max_num_tokens"]
    assert "max_seq_len is" in shorter["advice"][0]
    assert [p["ranks"][0]["offloaded_bytes"] > 0 for p in plans] == [False, False, False, True]
    assert 0 < offloaded["offloaded_layers"] < 32


@pytest.mark.parametrize("limits", ["--max_seq_len 131072", "--max_num_tokens 100000", ""])
def test_what_does_not_fit_names_its_largest_term_and_settings_that_do(plan, limits):
    memory = "--device_memory 8GiB" if limits else "--device_memory 3GiB"
    result = plan("llama-3.1-70b", f"{memory} {limits}")
    assert not result["fits"]
    assert "The largest term is" in result["advice"][0]
    assert not limits or result[limits.split()[0][2:]] == int(limits.split()[1])
    assert result["advice"][1:]
    for advice in result["advice"][1:]:
        change = re.match(r"--\w+ \w+|", advice)[0]
        kept = "" if "without" in advice or "Leaving out" in advice else limits
        assert plan("llama-3.1-70b", f"{memory} {kept} {change}")["fits"], advice


def test_the_pool_takes_its_share_of_free_or_total_memory_and_the_smaller_wins(plan):
    def rank(flags):
        return plan("llama-3-8b", f"--device_memory 80GiB {flags}")["ranks"][0]

    half = rank("--kv_cache_free_gpu_mem_fraction 0.5")
    assert half["kv_bytes"] == pytest.approx(80 * GIB - half["total_bytes"], rel=0.001)
    assert rank("--gpu_memory_utilization 0.5")["total_bytes"] == pytest.approx(40 * GIB, rel=0.001)
    assert rank("--gpu_memory_utilization 0.5 --max_tokens_in_paged_kvcache 8192")["kv_bytes"] == GIB


@pytest.mark.parametrize(
    ("model", "total", "active"),
    [
        ("qwen3-30b-a3b", 30.5, 3.4),
        ("qwen3-235b-a22b", 235.1, 22.2),
        ("mixtral-8x7b", 46.7, 12.9),
        ("glm-4.5-air", 106.9, 13.4),
        ("gemma-3-27b", 27.0, 27.0),  # Its vision tower has 0.4 more.
        ("gemma-4-26b-a4b", 25.2, 3.8),  # And this one's 0.6.
    ],
)
def test_parameters_are_counted_in_total_and_for_a_token(plan, model, total, active):
    result = plan(model, "--device_memory 80GiB --tp_size 8")
    assert result["fits"]
    assert [round(result[f"{it}_parameters"] / 1e9, 1) for it in ("total", "active")] == [total, active]


@pytest.mark.parametrize("ranks", [3, 5])
def test_eight_experts_are_balanced_over_any_number_of_cards(plan, ranks):
    def imbalance(flags):
        sizes = [it["weights_bytes"] for it in plan("mixtral-8x7b", flags)["ranks"]]
        return max(sizes) / min(sizes)

    flags = f"--device_memory 80GiB --tp_size {ranks}"
    assert imbalance(flags) < 1.06
    assert imbalance(f"{flags} --expert_parallel") > 1.4


def test_experts_are_offloaded_before_anything_that_every_step_reads(plan):
    result = plan("qwen3-30b-a3b", "--device_memory 24GiB")
    assert result["fits"]
    assert 0 < result["offloaded_expert_layers"] < 48
    assert result["offloaded_layers"] == result["ranks"][0]["terms"]["offload staging"] == 0


def test_window_layers_hold_only_their_window_of_a_long_context(plan):
    result = plan("gemma-2-9b", "--device_memory 80GiB --max_seq_len 8192")
    (rank,) = result["ranks"]
    layer_token = 2 * 8 * 256 * 2  # K and V, heads, head size, bytes
    assert rank["kv_bytes_per_sequence"] == 21 * (8192 + 4096 + 32) * layer_token
    assert result["kv_tokens"] > 1.32 * rank["kv_bytes"] / (42 * layer_token)


@pytest.mark.parametrize(("cards", "value_heads"), [(2, [24, 24]), (3, [18, 15, 15])])
def test_pages_and_recurrent_states_share_the_room_on_two_and_three_cards(plan, cards, value_heads):
    result = plan("qwen3.5-27b", f"--device_memory 80GiB --tp_size {cards}")
    assert (result["fits"], result["max_seq_len"], result["advice"]) == (True, 262_144, [])
    for rank, heads in zip(result["ranks"], value_heads, strict=True):
        slot = rank["terms"]["recurrent states"] / result["state_slots"]
        assert slot == 48 * heads * (128 * 128 + 3 * (128 + 2 * 128 / 3)) * 4
    first = result["ranks"][0]
    assert 0.4 < first["terms"]["recurrent states"] / first["kv_bytes"] < 1
    assert 0.9 * 80 * GIB < first["total_bytes"] <= 80 * GIB


def test_a_context_that_is_cut_leaves_recurrent_states_for_a_small_batch(plan):
    result = plan("qwen3.5-27b", "--device_memory 24GiB --quantization int4")
    assert (result["fits"], result["state_slots"]) == (True, 18)
    assert 50_000 < result["max_seq_len"] < 262_144


def test_the_table_has_a_bar_for_each_term(capsys):
    assert (
        main(["plan", "--model", str(SHAPES / "llama-3.1-70b"), "--device_memory", "80GiB", "--tp_size", "3"])
        == 0
    )
    table = capsys.readouterr().out
    assert re.findall("^ranks? .*", table, re.MULTILINE)[-1] == "rank 2"
    assert re.search(r"weights +[\d.]+ GiB  #+\n", table)


@pytest.mark.parametrize(
    ("model", "ranks", "published_gigabytes", "most"),
    [
        ("gpt-oss-120b", 1, 65.3, 1.02),
        ("qwen3-30b-a3b-fp8", 3, 31.2, 1.05),
        ("qwen3-30b-a3b-fp8", 4, 31.2, 1.15),  # Slices of 192 columns cut blocks of 128, which are copied.
    ],
)
def test_a_published_quantized_model_is_planned_at_the_size_of_its_files(
    plan, model, ranks, published_gigabytes, most
):
    result = plan(model, f"--device_memory 80GiB --tp_size {ranks}")
    assert result["fits"]
    assert result["offloaded_layers"] == result["offloaded_expert_layers"] == 0
    assert 0.99 < sum(rank["weights_bytes"] for rank in result["ranks"]) / (published_gigabytes * 1e9) < most


def test_a_quantized_model_is_advised_only_formats_that_are_smaller(plan):
    def formats_advised(model):
        advice = " ".join(plan(model, "--device_memory 24GiB")["advice"])
        return re.findall(r"--quantization (\w+ of the original model|\w+)", advice)

    assert formats_advised("qwen3-30b-a3b-fp8") == ["int4 of the original model"]
    assert formats_advised("gpt-oss-120b") == []


def test_deepseek_v3_fits_in_fp8_on_eight_cards_and_caches_576_values_a_token_and_layer(plan):
    plain = plan("deepseek-v3", "--tp_size 8 --device_memory 141GiB --speculative ngram")
    drafting = plan("deepseek-v3", "--tp_size 8 --device_memory 141GiB")
    assert plain["total_parameters"] == pytest.approx(671.0e9, rel=0.001)
    for result, layers in ((plain, 61), (drafting, 62)):
        assert (result["fits"], result["max_seq_len"], result["offloaded_expert_layers"]) == (
            True,
            163_840,
            0,
        )
        assert {rank["kv_bytes"] for rank in result["ranks"]} == {result["kv_tokens"] * layers * 576 * 2}


def test_a_sparse_model_gets_its_whole_length_and_its_scores_take_a_bounded_workspace(plan):
    result = plan("glm-5", "--tp_size 16 --device_memory 141GiB --speculative none")
    rank = result["ranks"][0]
    assert result["max_seq_len"] == 202_752
    assert rank["kv_bytes"] == result["kv_tokens"] * 78 * (576 + 128) * 2
    assert rank["terms"]["kernel workspace"] < result["max_num_tokens"] * 202_752 * 4 / 4
