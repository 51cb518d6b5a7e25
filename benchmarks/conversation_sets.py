"""The three conversation benchmarks."""

import lzma
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import extract_questions, get_data_path
from ctwm_gym.envs.conversation import ConversationEnv, Question
from ctwm_gym.envs.locomo import LoCoMoEnv
from ctwm_gym.envs.longmemeval import LongMemEvalEnv
from examples.beam import BROAD_TYPES, BeamEnv


@contextmanager
def open_conversation_sets() -> Iterator[dict[str, ConversationEnv]]:
    with extract_questions() as questions, tempfile.TemporaryDirectory() as directory:
        locomo = Path(directory, "locomo.json")
        locomo.write_bytes(lzma.decompress(get_data_path("conversations", "locomo5.json.xz").read_bytes()))
        with tarfile.open(get_data_path("conversations", "beam.tar.xz")) as archive:
            archive.extractall(directory, filter="data")
        yield {
            "LongMemEval": LongMemEvalEnv(questions),
            "LoCoMo": LoCoMoEnv(locomo),
            "BEAM": BeamEnv(Path(directory, "beam")),
        }


def list_episodes(env: ConversationEnv, *, is_test: bool) -> list[str]:
    """Return the ids of the test split's episodes, or of all the others."""
    return [each for each in env.episode_ids() if (env.get_episode_split(each) == "test") == is_test]


def has_recall(question: Question) -> bool:
    """Whether a question counts towards evidence recall."""
    return bool(question.evidence) and not question.abstention and question.type not in BROAD_TYPES
