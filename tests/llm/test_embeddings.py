import pytest

from ctwm_gym.agents import ContextOverflowError, EndpointEmbedder, ModelError, ServerError
from ctwm_gym.decision import Role
from ctwm_gym.meter import EpisodeMeter
from tests.model_server import OVERFLOW, RATE_LIMIT, Response, get_refusing_url, make_embeddings


@pytest.fixture
def embedder(server):
    server.reply = make_embeddings
    return EndpointEmbedder("m", base_url=server.base_url)


def make_response(*indexes):
    return Response({"data": [{"embedding": [n + 0.1], "index": index} for n, index in enumerate(indexes)]})


@pytest.mark.parametrize(("indexes", "order"), [((None, None), (0, 1)), ((1, None), (1, 0)), ((0, 0), (0, 1))])
def test_an_index_is_followed_and_may_be_missing(server, embedder, indexes, order):
    server.script(RATE_LIMIT, make_response(*indexes))
    assert embedder(["a", "b"]) == [[index + 0.1] for index in order]


@pytest.mark.parametrize(
    "reply", [make_response(0), make_response(1, 1), make_response(0, 1, 2), Response({"data": [1]})]
)
def test_a_reply_without_one_vector_a_text_is_rejected(server, embedder, reply):
    server.script(reply)
    with pytest.raises(ModelError, match="one vector for each"):
        embedder(["a", "b"])


def test_failures_are_those_of_the_chat_client(server, embedder):
    server.script(OVERFLOW)
    with pytest.raises(ContextOverflowError):
        embedder(["a"])
    with pytest.raises(ServerError, match="Start the server"):
        EndpointEmbedder("m", base_url=get_refusing_url())(["a"])


def test_each_episode_counts_its_vectors_and_only_the_first_is_billed(server, embedder, tmp_path):
    calls = []
    for mode in ("live", "live", "replay"):
        with EpisodeMeter(cache=tmp_path, mode=mode) as meter:
            assert embedder(["a b", "cde"]) == [[3, 2], [3, 1]]
        calls += [(call.role, call.prompt_tokens, call.from_cache, call.reply) for call in meter.pop_calls()]
    assert calls == [(Role.EMBEDDER, 3, cached, None) for cached in (False, True, True)]
    with EpisodeMeter(mode="dry"):
        assert len(embedder(["x", "y", "z"])) == 3
    assert len(server.requests) == 1


def test_vectors_have_a_name_only_if_the_user_gives_one_outside_an_experiment(server, embedder):
    named = EndpointEmbedder("m", base_url=server.base_url, name="mine")
    assert (embedder.name, named.name) == (None, "mine")
    with EpisodeMeter():
        assert named.name is None
