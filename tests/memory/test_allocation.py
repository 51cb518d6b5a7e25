import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctwm_gym.audit import concentration
from ctwm_gym.memory import Budget, Candidate, Piece, Record, Retriever, make_policy, parse, shares
from ctwm_gym.memory.sentences import join_sentences, split_sentences
from ctwm_gym.percept import Fact
from ctwm_gym.wrappers import CTWMMemory
from tests.policy_helpers import make_graph_world, make_percept, observe_path, recall_current_state, run_walk

sizes = st.integers(2, 200)
taus = st.floats(0.01, 4)
gaps = st.floats(0.01, 2)


@given(sizes, taus)
def test_shares_strictly_decrease_with_rank(m, tau):
    assert sum(shares(m, tau)) == pytest.approx(1)
    assert all(higher > lower for higher, lower in pairwise(shares(m, tau)))


@given(sizes, taus, gaps, st.data())
def test_the_ratio_of_two_shares_is_a_power_that_grows_with_tau(m, tau, gap, data):
    r = data.draw(st.integers(1, m - 1))
    s = data.draw(st.integers(r + 1, m))
    low, high = shares(m, tau), shares(m, tau + gap)
    assert low[r - 1] / low[s - 1] == pytest.approx((s / r) ** tau)
    assert high[r - 1] / high[s - 1] > low[r - 1] / low[s - 1]


@given(sizes, taus, gaps, st.data())
def test_the_mass_of_the_core_grows_with_tau(m, tau, gap, data):
    k = data.draw(st.integers(1, m - 1))
    assert sum(shares(m, tau + gap)[k:]) < sum(shares(m, tau)[k:])


@given(sizes)
def test_shares_become_uniform_as_tau_approaches_zero(m):
    ginis = [concentration([round(share * 10**9) for share in shares(m, tau)]).gini for tau in (0.1, 0.001, 1e-6)]
    assert ginis[0] > ginis[1] > ginis[2]
    assert ginis[2] < 1e-5
    assert shares(m, 1e-9) == pytest.approx([1 / m] * m)


def test_higher_tau_shows_fewer_records():
    shown = [
        sum(
            len(step.info["memory_shown"]) for step in run_walk(CTWMMemory(make_graph_world(600, n_states=30), tau=tau))
        )
        for tau in (0.5, 1, 1.5, 2)
    ]
    assert all(more > fewer for more, fewer in pairwise(shown))


@pytest.mark.parametrize("budget", [24, 32, 64])
def test_the_core_is_the_first_ranks_and_the_summary_counts_all_other_outcomes(budget):
    env = CTWMMemory(make_graph_world(300, n_states=20), budget=budget)
    _, info = env.reset(seed=0)
    for step in range(300):
        actions = info["admissible_actions"]
        observation, *_, info = env.step(actions[step % len(actions)])
        placements, shown = env.explain(), info["memory_shown"]
        assert [each.part for each in placements] == ["core"] * len(shown) + ["tail"] * (len(placements) - len(shown))
        assert tuple(each.record for each in placements[: len(shown)]) == shown
        assert [each.share for each in placements] == shares(len(placements), 1.0)
        assert sum(each.tokens for each in placements) <= info["memory_tokens"]
        known = len(env.policy.store.leaving(info["state"])) + sum(each.record.inferred for each in placements)
        assert len(shown) + sum(group.count for group in parse(observation).groups) == known


def test_long_fact_is_excerpted_around_the_cue():
    def rank_all(store, percept):
        return store.entries

    policy = make_policy("ctwm", retriever=rank_all)
    policy.reset(0)
    long = Fact("filler " * 200 + "the needle is here " + "filler " * 200)
    policy.observe(None, make_percept("x", facts=(Fact("short one"), long)))
    recalled = policy.recall(make_percept("needle"), Budget(90))
    assert [record.excerpt is None for record in recalled.shown] == [True, False]
    assert "needle" in recalled.shown[1].excerpt
    assert recalled.shown[1].excerpt in recalled.text


def test_evicted_records_still_count_in_the_summary():
    policy = observe_path("p a q a r a s a t a p", capacity=2)
    assert len(policy.held()) == 2
    assert [(group.label, group.count) for group in parse(recall_current_state(policy).text).groups] == [
        ("forgotten", 3)
    ]


def allocate_sentences(allocation, budget):
    """Eight records of four sentences each, of which the third matters most. Returns the sentences shown of each."""

    class Ranked(Retriever):
        def rank(self, store, percept, budget):
            texts = [[f"Record {rank} has sentence {index}. " for index in range(4)] for rank in range(8)]
            worth = {text: (0.1, 0.1, 0.7, 0.1)[index] for record in texts for index, text in enumerate(record)}
            return [
                Candidate(Record("x", fact=Fact("".join(each))), pieces=[Piece(t, (t,)) for t in each], worth=worth)
                for each in texts
            ]

    policy = make_policy("ctwm", retriever=Ranked, allocation=allocation)
    policy.reset(0)
    text = policy.recall(make_percept("x"), Budget(budget)).text
    return [re.findall(rf"Record {rank} has sentence (\d)", text) for rank in range(8)], text


def test_detail_decreases_with_rank():
    shown, text = allocate_sentences("rank", 86)
    assert shown == [list("0123"), *[["2"]] * 6, []]
    assert text.endswith("\n+1 more")


@pytest.mark.parametrize(
    ("allocation", "budget", "counts"),
    [
        ("greedy", 74, [4, 4, 0, 0, 0, 0, 0, 0]),
        ("cut", 74, [4, 4, 2, 0, 0, 0, 0, 0]),
        ("equal", 90, [3, 1, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_the_simpler_allocations(allocation, budget, counts):
    assert [len(each) for each in allocate_sentences(allocation, budget)[0]] == counts


@given(st.text(st.sampled_from("ab .!?,\n。") | st.characters(), max_size=200), st.integers(9, 60))
def test_sentences_concatenate_to_their_text(text, longest):
    assert "".join(split_sentences(text, longest)) == text


@pytest.mark.parametrize(
    ("indexes", "expected"),
    [([0, 1, 2], "A. B. C."), ([0, 2], "A. ... C."), ([1], "... B...."), ([0], "A...."), ([2], "... C.")],
)
def test_every_omission_is_marked(indexes, expected):
    assert join_sentences(["A. ", "B. ", "C."], indexes) == expected


@pytest.mark.parametrize("fields", [{}, {"speaker": "Ana"}, {"kind": "step", "action": "look"}])
def test_short_records_do_not_displace_the_first_of_a_bare_ranking(fields):
    first = Fact("We drove to the coast on Friday. " * 4 + "The ferry was late.", **fields)
    facts = (first, *(Fact(f"Hi {number}!", **fields) for number in range(30)))
    policy = make_policy("ctwm", retriever=lambda store, percept: list(store.entries), tau=0.5)
    policy.reset(0)
    policy.observe(None, make_percept("x", facts=facts))
    assert first.text in recall_current_state(policy, budget=70).text
