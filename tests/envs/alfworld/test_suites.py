from collections import defaultdict

import pytest

from ctwm_gym.agents import Housekeeper, Searcher, iter_steps
from ctwm_gym.suite import Verdict, suite_of
from ctwm_gym.wrappers import CTWMMemory
from tests.envs.alfworld.games import make_alfworld, make_chores


@pytest.mark.parametrize(("limit", "won", "label"), [(50, True, "won"), (2, False, "lost")])
def test_game_score_and_verdict_at_the_last_step(tiny_games, limit, won, label):
    env = CTWMMemory(make_alfworld(tiny_games, max_episode_steps=limit))
    suite, game = suite_of(env), env.unwrapped
    *earlier, last = iter_steps(env, Searcher(), seed=0, options=suite.episodes(game)[0])
    assert suite.score(game, last) == {"success": won}
    assert suite.verdict(game, last) == Verdict(won, label)
    assert {suite.verdict(game, step) for step in earlier} == {None}
    assert suite.group(game) in str(game.game_file)
    assert game.game_file in suite.data_files(game)


def test_each_chore_is_scored_once_by_rarity(tiny_games):
    env = make_chores(tiny_games, chores=30)
    suite, house = suite_of(env), env.unwrapped
    scores, verdicts, reward = defaultdict(list), [], 0
    for step in iter_steps(env, Housekeeper(), seed=0):
        reward += step.reward
        verdicts += filter(None, [suite.verdict(house, step)])
        for name, value in suite.score_step(house, step).items():
            scores[name].append(value)
    assert set(scores) == {metric.name for metric in suite.metrics}
    assert len(scores["success"]) == len(scores["rare_success"]) + len(scores["common_success"]) == 30
    assert len(scores["rare_success"]) < len(scores["common_success"])
    assert 0 < sum(scores["success"]) == reward < 30
    assert [verdict.success for verdict in verdicts[:-1]] == scores["success"][:-1]
    assert verdicts[-1].label == f"won {reward:.0f} of 30"
