"""The bench recognizes the logs that the shipped weights were fitted on by their content."""

import json
import lzma

import pytest

from ctwm_gym.envs.logs.fitted import DIGESTS_PATH, identify_fitted_log
from ctwm_gym.errors import InputError
from ctwm_gym.experiments.bench.runner import _select_settings
from tests.envs.logs.helpers import encode_lines, make_reply, make_user


def test_a_users_log_with_a_fitted_name_is_played_whole_as_its_own_suite(tmp_path):
    path = tmp_path / "retail.jsonl"
    path.write_text(encode_lines([[make_user("Hello."), make_reply("Yes?")]]))
    settings = {setting.name: setting.env for setting, _ in _select_settings("logs-retail", {}, path)}
    assert settings == {"logs-retail": "logs,dataset=retail,split=test", "logs-retail-own": "logs"}


@pytest.mark.parametrize("name", json.loads(DIGESTS_PATH.read_bytes()))
def test_each_fitted_log_is_recognized(real_data, name):
    assert identify_fitted_log(real_data / "logs" / f"{name}.jsonl.xz") == name


def test_a_renamed_copy_is_scored_only_on_test_tasks(real_data, tmp_path):
    episodes = list(
        map(json.loads, lzma.decompress((real_data / "logs" / "retail.jsonl.xz").read_bytes()).splitlines())
    )
    path = tmp_path / "mine.jsonl"
    path.write_text(encode_lines(episodes[::-2]))
    _, (setting, _) = _select_settings("logs", {}, path)
    assert (setting.name, setting.env, setting.budgets) == ("logs-mine", "logs,split=test", (256, 512, 1024))
    path.write_text(encode_lines(episode["messages"] for episode in episodes))
    with pytest.raises(InputError, match="Restore the ids and tasks of the retail log"):
        _select_settings("logs", {}, path)
