"""User-defined memories, agents and environments, in a module that a spec can name."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import gymnasium as gym

from ctwm_gym.agents import ModelClient
from ctwm_gym.decision import Decision
from ctwm_gym.memory import Policy, pack
from ctwm_gym.meter import ask_model, outside_call, report_tokens
from ctwm_gym.percept import Fact, Percept
from ctwm_gym.spaces import AnyText
from ctwm_gym.suite import Evidence, Metric, Suite, Verdict


class LatestMemory(Policy):
    def recall(self, percept, budget):
        return pack(list(self.store.entries)[::-1][:2], budget)


class ModelCallingMemory(LatestMemory):
    """Asks the run's model about each observation."""

    def observe(self, action, percept):
        super().observe(action, percept)
        self.ask(f"What matters in {percept.state}, at step {self.store.step}?")

    def ask(self, prompt):
        ask_model(prompt, max_tokens=20)


class OwnClientMemory(ModelCallingMemory):
    """Creates its own client, calls it in a thread, and suppresses every error."""

    def __init__(self, url):
        super().__init__()
        self.client = ModelClient("own", base_url=url)

    def ask(self, prompt):
        with suppress(Exception), ThreadPoolExecutor(1) as pool:
            pool.submit(self.client.ask, prompt, max_tokens=20).result()

    def close(self):
        self.client.close()


class TokenReportingMemory(ModelCallingMemory):
    def ask(self, prompt):
        report_tokens(7, 3)


class FailingCallMemory(ModelCallingMemory):
    """Calls a model through another library, whose server is down."""

    def ask(self, prompt):
        with outside_call(prompt, max_tokens=20):
            raise RuntimeError("429 Too Many Requests")


class CheckpointMemory(LatestMemory):
    def __init__(self, weights, log=None):
        super().__init__()
        self.log = log

    def reset(self, seed):
        super().reset(seed)
        if self.log:
            with Path(self.log).open("a") as file:
                print(seed, file=file)


class CloseTrackingMemory(LatestMemory):
    events = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.events.append("created")

    def close(self):
        self.events.append("closed")


class ModelCallingAgent:
    """Lists no calls in its decisions, and has no `skip`."""

    def reset(self, env, seed):
        pass

    def act(self, observation, info):
        ask_model(observation, max_tokens=20)
        return Decision(info["admissible_actions"][0])


class QuizSuite(Suite):
    unit = "list"
    data_option = "path"
    memories = "ctwm,graph,none"
    metrics = (Metric("recalled", "recalled", "Recalled is the share of words shown.", binary=True, if_unfinished=0),)

    def episodes(self, env):
        return [{"line": line} for line in range(len(env.lists))]

    def data_files(self, env):
        return [env.path]

    def group_step(self, env, step):
        return "first" if step.index == 1 else "later"

    def score_step(self, env, step):
        return {"recalled": step.info["percept"].cue in step.info["memory_context"]} if step.index else {}

    def verdict(self, env, step):
        if scores := self.score_step(env, step):
            shown = scores["recalled"]
            return Verdict(shown, "as the quiz sees it", evidence=(Evidence(step.info["percept"].cue, shown),))
        return None


class QuizEnv(gym.Env):
    """Each line of a file is a list. Its words that start with + are observed, and then each word is queried."""

    suite = QuizSuite()
    observation_space = action_space = AnyText()

    def __init__(self, path):
        self.path = Path(path)
        self.lists = [line.split() for line in self.path.read_text().splitlines()]

    def reset(self, *, seed=None, options=None):
        words = self.lists[options["line"]]
        self.remaining_words = [word.lstrip("+") for word in words]
        facts = tuple(Fact(word[1:]) for word in words if word.startswith("+"))
        return "Listen.", Percept("told", None, ("next",), facts).info()

    def step(self, action):
        word = self.remaining_words.pop(0) if self.remaining_words else None
        return f"Was it {word}?", 0.0, word is None, False, Percept("asked", word, ("yes",)).info()


gym.register("Quiz-v0", QuizEnv)
