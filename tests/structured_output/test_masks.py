"""A grammar delays only its own request. Stand-in ranks run the steps, beside a real grammar process."""

import signal

import psutil
import pytest

from tests.engine.simulation import EOS, World, limits_of
from tests.tiny import save_tokenizer
from tests.worlds.processes import wait_until
from tp_engine.processes import Helper
from tp_engine.structured_output import mask_process
from tp_engine.structured_output.mask_process import Ask, Grammar, Setup, Vocabularies
from tp_engine.structured_output.masks import MAX_LOSSES, Grammars

ANYTHING = "start: (<[0-3]>)*"  # The stand-in ranks ignore masks, and sample only these and EOS.
FAULTY_COMPILER = """
from tp_engine.structured_output.mask_process import Vocabularies, main

def compile(self, text, original=Vocabularies.compile):
    while text == "endless":
        pass
    if text == "greedy":
        bytes(2**32)
    return original(self, text)

Vocabularies.compile = compile
"""


@pytest.fixture
def setup(tmp_path):
    save_tokenizer(tmp_path)
    return Setup((tmp_path / "tokenizer.json").read_text(), 301, (EOS,))


@pytest.fixture
def world(setup, request):
    world = World(limits_of(windows=(0, 5)), pages=200, overlap=getattr(request, "param", False))
    world.leader.grammars = Grammars(setup, world.scheduler)
    yield world
    world.leader.grammars.close()


def shared_process(world):
    return world.leader.grammars.groups[0].process.process


def set_patience(monkeypatch, seconds):
    monkeypatch.setattr("tp_engine.engine.leader.MIN_MASK_SECONDS", seconds)
    monkeypatch.setattr("tp_engine.engine.leader.MAX_MASK_SECONDS", seconds)


def tokens_with_no_grammar(prompt, new):
    world = World(limits_of(windows=(0, 5)), pages=200)
    (id,) = world.submit(prompt, new=new, stop_ids=frozenset([EOS]))
    seq = world.scheduler.waiting[id]
    world.run()
    return seq.tokens


@pytest.mark.parametrize("world", [True], indirect=True)
def test_steps_with_a_grammar_overlap_and_each_row_has_its_mask(world, monkeypatch):
    set_patience(monkeypatch, 60)
    masks = []
    sample = world.ranks.sample
    world.ranks.sample = lambda sampling: masks.append(sampling.extras[0].allowed) or sample(sampling)
    (id,) = world.submit([1], new=12, grammar=ANYTHING, stop_ids=frozenset([EOS]))
    world.run()
    assert len(world.token_steps[id]) == world.stats.steps == 12
    assert world.stats.overlapped_steps == 11
    assert len(masks) == 12 and None not in masks


@pytest.mark.parametrize("world", [True], indirect=True)
def test_a_mask_that_misses_its_launched_step_delays_only_its_own_token(world, monkeypatch):
    set_patience(monkeypatch, 60)
    (constrained,) = world.submit([1], new=12, grammar=ANYTHING, stop_ids=frozenset([EOS]))
    seq = world.scheduler.waiting[constrained]
    while len(world.token_steps[constrained]) < 3:
        world.run(steps=1)
    grammars = world.leader.grammars
    shared_process(world).send_signal(signal.SIGSTOP)
    update = grammars.update
    monkeypatch.setattr(grammars, "update", lambda patience, may_wait: update(patience, may_wait=False))
    (free,) = world.submit([2], new=10)
    world.run(steps=1)
    assert [chunk.is_void for chunk in world.leader.in_flight[0].late_chunks] == [True]
    world.run(steps=10)
    assert world.finished == [free]
    assert len(world.token_steps[constrained]) == 4
    shared_process(world).send_signal(signal.SIGCONT)
    monkeypatch.setattr(grammars, "update", update)
    world.run()
    assert seq.tokens == tokens_with_no_grammar([1], new=12)
    assert world.pool.in_use == 0


def test_others_get_a_token_in_every_step_while_a_mask_does_not_come(world):
    (constrained,) = world.submit([1], new=30, grammar=ANYTHING, stop_ids=frozenset([EOS]))
    while not world.token_steps[constrained]:
        world.run(steps=1)
    process = shared_process(world)
    process.send_signal(signal.SIGSTOP)
    late = world.submit([1], new=2, n=3, grammar=ANYTHING, stop_ids=frozenset([EOS]))
    before = world.stats.steps
    (free,) = world.submit([2], new=10)
    world.run(steps=10)
    assert world.token_steps[free] == list(range(before + 1, before + 11))
    assert world.finished == [free]
    process.send_signal(signal.SIGCONT)
    world.run()
    assert sorted(world.finished) == [constrained, *late, free]
    assert not world.errors


def test_a_grammar_whose_process_keeps_being_killed_fails_alone(world):
    (doomed,) = world.submit([1], new=30, grammar=ANYTHING)
    (free,) = world.submit([2], new=10)
    group = world.leader.grammars.groups[0]
    for _ in range(MAX_LOSSES):
        while group.process is None:
            world.run(steps=1)
        process = group.process
        process.process.send_signal(signal.SIGSTOP)
        world.run(steps=2)
        process.process.kill()
        while group.process is process:
            world.run(steps=1)
    world.run()
    assert sorted(world.finished) == [doomed, free]
    assert world.errors == {doomed: "the process that runs the grammar was lost 3 times in a row"}


def test_a_stopped_process_is_replaced_and_its_requests_get_the_same_tokens(world, monkeypatch):
    monkeypatch.setattr("tp_engine.processes.STALL_SECONDS", 0.3)
    (id,) = world.submit([1], new=12, grammar=ANYTHING, stop_ids=frozenset([EOS]))
    seq = world.scheduler.waiting[id]
    while len(world.token_steps[id]) < 3:
        world.run(steps=1)
    stopped = shared_process(world)
    stopped.send_signal(signal.SIGSTOP)
    world.run()
    assert not world.errors
    assert seq.tokens == tokens_with_no_grammar([1], new=12)
    assert not psutil.pid_exists(stopped.pid)


def submit_innocents(world, grammars=(ANYTHING, f"{ANYTHING} ", f"{ANYTHING}  ")):
    ids = [world.submit([1], new=12, grammar=text, stop_ids=frozenset([EOS]))[0] for text in grammars]
    return [world.scheduler.waiting[id] for id in ids]


def test_a_grammar_that_fills_the_memory_costs_only_its_own_request(faulty_compiler, world):
    innocents = submit_innocents(world)
    (doomed,) = world.submit([1], new=12, grammar="greedy")
    world.run()
    assert list(world.errors) == [doomed]
    assert world.errors[doomed].startswith("the grammar failed: it ran out of memory")
    assert [seq.tokens for seq in innocents] == tokens_of_innocents_alone()


def tokens_of_innocents_alone():
    world = World(limits_of(windows=(0, 5)), pages=200)
    innocents = submit_innocents(world, [None] * 3)
    world.run()
    return [seq.tokens for seq in innocents]


@pytest.fixture
def faulty_compiler(tmp_path, monkeypatch):
    """In the processes that start from now on, one grammar compiles for ever and one takes 4 GiB."""
    (tmp_path / "faulty.py").write_text(FAULTY_COMPILER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tp_engine.structured_output.masks.Helper", lambda _: Helper("faulty"))


def test_a_mask_that_never_comes_ends_only_its_own_request(faulty_compiler, world, monkeypatch):
    monkeypatch.setattr("tp_engine.structured_output.masks.MAX_ANSWER_CPU_SECONDS", 0.6)
    innocents = submit_innocents(world)
    (stuck,) = world.submit([1], grammar="endless")
    world.run()
    assert list(world.errors) == [stuck]
    assert "took over 0.6 seconds" in world.errors[stuck]
    assert [seq.tokens for seq in innocents] == tokens_of_innocents_alone()


def test_work_for_a_cancelled_request_ends_while_the_leader_is_idle(faulty_compiler, world, monkeypatch):
    monkeypatch.setattr("tp_engine.structured_output.masks.MAX_ABANDONED_CPU_SECONDS", 0.3)
    (stuck,) = world.submit([1], grammar="endless")
    world.run(steps=2)
    process = shared_process(world)
    world.scheduler.remove(stuck)
    wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)
    (later,) = world.submit([1], new=12, grammar=ANYTHING, stop_ids=frozenset([EOS]))
    world.run()
    assert not world.errors
    assert len(world.token_steps[later]) == 12


def test_a_grammar_is_compiled_once_for_all_its_sequences(setup, monkeypatch):
    compiled = []
    compile = Vocabularies.compile
    monkeypatch.setattr(Vocabularies, "compile", lambda *given: compiled.append(1) or compile(*given))
    grammar = Grammar('start: "a" | "b"', Vocabularies(setup))
    grammar.thread.shutdown()
    masks = {grammar.answer(Ask(id, [], [])).masks[0] for id in range(128)}
    assert len(masks) == len(compiled) == 1


def test_a_grammar_that_outgrows_its_limits_says_so_briefly(setup):
    properties = ", ".join(f'"p{index}": {{"type": "integer"}}' for index in range(600))
    grammar = Grammar(
        f'start: %json {{"type": "object", "properties": {{{properties}}}}}', Vocabularies(setup)
    )
    grammar.thread.shutdown()
    tokens = mask_process.make_vocabulary(setup).tokenize_str('{"p1": 5, "p3": 5, "')
    assert 0 < len(grammar.answer(Ask(0, tokens, [])).error) < 400
