"""The sampler and the log normalizer. Every draw is seeded."""

import math
from dataclasses import replace

import pytest
import torch

from tp_engine.kernels.sampling import reference
from tp_engine.worker.sampler import top_logits

INF = math.inf
NAN = math.nan
LOGITS = [0.3, 2.0, -1.0, 1.2, -INF, 1.2, 0.0, 1.7, -0.4, 0.8]


def draw(cases, rows, **settings):
    return draws(cases, rows, **settings).ids.cpu().long()


def draws(cases, rows, **settings):
    logits = torch.as_tensor(rows, dtype=torch.float32)
    ops = cases.start(vocab=logits.shape[1], logit_rows=len(logits))
    on_device = cases.blank(*logits.shape, "float32").copy_(logits)
    out = cases.draws(len(logits))
    ops.sample(on_device, cases.sampling(len(logits), **settings), out)
    torch.testing.assert_close(on_device.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return out


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.7}, {"temperature": 1.5, "top_k": 7, "top_p": 0.8, "min_p": 0.1}], ids=str
)
def test_draws_follow_the_filtered_distribution(logit_cases, settings):
    count = 200
    counts = draw(logit_cases, [LOGITS] * count, **settings).bincount(minlength=len(LOGITS))
    filters = {"top_k": 0, "top_p": 1.0, "min_p": 0.0} | settings
    expected = reference.distribution(torch.tensor(LOGITS), **filters) * count
    kept = expected > 0
    assert not counts[~kept].any()
    chi_squared = ((counts - expected)[kept].square() / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_squared / 2) > 0.001


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 1},
        {"top_k": 3},  # The third is one of a tie.
        {"top_k": 10},  # More than there are finite logits.
        {"top_p": 0.4},
        {"top_p": 1e-9},
        {"min_p": 0.6},
        {"top_k": 2, "top_p": 0.5},  # top_p is a share of what top_k leaves.
    ],
    ids=str,
)
def test_filtering_draws_what_masking_the_same_ids_draws(logit_cases, filters):
    logits = torch.tensor(LOGITS)
    kept = reference.distribution(logits, 2.0, **{"top_k": 0, "top_p": 1.0, "min_p": 0.0} | filters) > 0
    masked = draw(logit_cases, logits.masked_fill(~kept, -INF).expand(12, -1), temperature=2.0)
    assert torch.equal(draw(logit_cases, logits.expand(12, -1), temperature=2.0, **filters), masked)


@pytest.mark.parametrize(("top_k", "top_p"), [(700, 0.3), (20, 0.8), (0, 0.1)])
def test_filters_hold_over_a_vocabulary_of_many_tiles(logit_cases, top_k, top_p):
    logits = torch.randn(3, 9001, generator=torch.Generator().manual_seed(1))
    kept = torch.stack([reference.distribution(row, 3.0, top_k, top_p, 0.0) > 0 for row in logits])
    masked = draw(logit_cases, logits.masked_fill(~kept, -INF), temperature=3.0)
    assert torch.equal(draw(logit_cases, logits, temperature=3.0, top_k=top_k, top_p=top_p), masked)


def test_noise_is_spread_evenly_over_a_large_vocabulary(logit_cases):
    ids = draw(logit_cases, torch.zeros(40, 8192), temperature=1.0)
    assert len(ids.unique()) >= 38
    assert abs(ids.double().mean() - 4096) < 3.3 * 8192 / math.sqrt(12 * 40)


def test_greedy_ties_go_to_the_lowest_id(logit_cases):
    logits = torch.zeros(2, 9001)
    logits[0, [8200, 4100, 4500]] = 5
    logits[1, [9000, 8999]] = 5
    assert draw(logit_cases, logits, temperature=0.0, top_k=5).tolist() == [4100, 8999]


def test_a_draw_depends_on_its_own_row_alone(logit_cases):
    ops = logit_cases.start(vocab=50, logit_rows=6)
    logits = logit_cases.put(logit_cases.random(6, 50))
    sampling = logit_cases.sampling(6, 1.0)
    sampling.temperature[1] = 0.0
    sampling.top_k[2] = 3
    sampling.top_p[4] = 0.2
    together = logit_cases.draws(6)
    alone = logit_cases.draws(1)
    ops.sample(logits, sampling, together)
    for row in range(6):
        own = replace(sampling, **{name: tensor[row : row + 1] for name, tensor in vars(sampling).items()})
        ops.sample(logits[row : row + 1], own, alone)
        assert (alone.ids[0], alone.scores[0]) == (together.ids[row], together.scores[row])


def test_the_best_draw_of_a_rows_slices_is_the_rows_draw(logit_cases):
    assert logit_cases.sample_in_slices(8, 2500).error() == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("settings", [{"temperature": 0.0}, {"temperature": 1.0, "top_k": 2}], ids=str)
def test_scores_expose_nan_and_infinity_but_take_masked_ids(logit_cases, settings):
    logits = torch.zeros(4, 2500)
    logits[0, 2400] = NAN
    logits[1, 7] = INF
    logits[2] = -INF
    logits[3, :2499] = -INF
    *broken, masked = draws(logit_cases, logits, **settings).scores.tolist()
    assert broken == [INF, INF, -INF]
    assert math.isfinite(masked)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0.0, 1e-38, 1.0, 1e38])
def test_broken_logits_still_give_a_valid_id(logit_cases, temperature):
    rows = [[NAN] * 3, [-INF] * 3, [INF, 0, INF], [1, NAN, 2], [3e38, -3e38, 0], [-INF, -INF, -5]]
    ids = draw(logit_cases, rows, temperature=temperature, top_k=2, top_p=0.5, min_p=0.1)
    assert ((ids >= 0) & (ids < 3)).all() and ids[-1] == 2


def test_a_mask_bans_just_the_ids_whose_bits_are_clear_in_just_its_row(logit_cases):
    case = logit_cases.mask_logits(4, 2051)
    assert case.error() <= case.tolerance


@pytest.mark.parametrize("vocab", [1, 77, 20001])
def test_log_normalizer_matches_the_reference_without_overflow(logit_cases, vocab):
    case = logit_cases.log_normalizer(3, vocab)
    assert case.error() <= case.tolerance


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_log_normalizer_exposes_nan_and_infinity_but_takes_masked_ids(logit_cases):
    ops = logit_cases.start(vocab=3, logit_rows=3)
    out = logit_cases.put(torch.zeros(3))
    ops.log_normalizer(logit_cases.put(torch.tensor([[0, NAN, 1], [0, INF, 1], [-INF, 2, -INF]])), out)
    assert out.isfinite().tolist() == [False, False, True]
    assert out[2].item() == pytest.approx(2)


@pytest.mark.parametrize("filters", [{}, {"top_k": 40, "top_p": 0.8}, {"top_p": 0.5}, {"min_p": 0.1}])
def test_each_draw_is_the_one_that_the_reference_makes_of_the_same_noise(logit_cases, filters):
    assert logit_cases.sample(4, 2500, 2.0, first_id=1000, **filters).error() == 0


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.45}])
@pytest.mark.parametrize("fault", ["greedy", "unfiltered", "uniform among the kept", "temperature of 1"])
def test_the_cases_fail_a_wrong_sampler(numba_cases, monkeypatch, filters, fault):
    generator = torch.Generator().manual_seed(0)

    def sample(ops, logits, sampling, out, first_id=0):
        chances = (logits / sampling.temperature[:, None]).softmax(1)
        is_kept = chances >= chances.topk(3).values[:, -1:]
        chances = {
            "greedy": chances == chances.amax(1, keepdim=True),
            "unfiltered": chances,
            "uniform among the kept": is_kept,
            "temperature of 1": logits.softmax(1) * is_kept,
        }[fault]
        out.ids.copy_(chances.float().multinomial(1, generator=generator)[:, 0])
        out.scores.copy_(logits.gather(1, out.ids[:, None].long())[:, 0])

    sound = numba_cases.frequencies(**filters)
    assert sound.error() <= sound.tolerance < 0.08
    monkeypatch.setattr(type(numba_cases.start()), "sample", sample)
    for case in (numba_cases.frequencies(**filters), numba_cases.sample(2, 300, 2.0, **filters)):
        assert case.error() > case.tolerance


@pytest.mark.parametrize(("vocab", "count"), [(50_003, 5), (8192, 8), (8192, 0), (300, 20)])
def test_the_top_logits_are_those_of_a_full_search(vocab, count):
    logits = torch.randn(3, vocab + 5, generator=torch.Generator().manual_seed(0))[:, :vocab]
    logits[0, -3:] += 9
    logits[1, 128:140] += 9  # All of them lie in one run.
    values, ids = top_logits(logits, count, torch.empty(logits.shape))
    assert torch.equal(values, logits.topk(count).values)
    assert torch.equal(logits.gather(1, ids), values)
