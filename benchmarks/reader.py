"""Whether key sentences track a real reader's answers: CTWM against TopK on LongMemEval, at 250 GPT-2 tokens.

transformers serve HuggingFaceTB/SmolLM2-1.7B-Instruct --host 127.0.0.1 --port 8731
python -m benchmarks.reader --base-url http://127.0.0.1:8731/v1

Replies are stored in `--cache`, so the same command resumes. An answer is right if it passes `normalized_match`.
"""

import argparse
import sys
from statistics import fmean

from benchmarks.common import extract_questions, print_table
from benchmarks.conversation_recall import KEY_SENTENCE_RECALL, format_difference, format_percent
from benchmarks.conversation_sets import list_episodes
from ctwm_gym.agents import ModelClient, iter_steps
from ctwm_gym.envs.conversation import Listener, normalized_match
from ctwm_gym.envs.longmemeval import LongMemEvalEnv
from ctwm_gym.envs.longmemeval.key_sentences import get_key_sentences
from ctwm_gym.wrappers import CTWMMemory, TopKMemory

MEMORIES = {"CTWM": CTWMMemory, "TopK": TopKMemory}
SYSTEM = "Answer the user's question from their earlier messages, which are listed by date. Reply in a few words."
REPLY_TOKENS = 24
UNMATCHABLE = "single-session-preference"  # Its right answers are descriptions, which only a judge can check.


def choose_questions(env, count):
    """Return questions of the test split with key sentences and a short answer."""
    chosen = []
    for question_id in list_episodes(env, is_test=True):
        (question,) = env.load(question_id)
        if (
            len(chosen) < count
            and get_key_sentences(question)
            and not question.abstention
            and question.type != UNMATCHABLE
        ):
            chosen.append(question_id)
    return chosen


def evaluate_question(memory, question_id, client):
    """Return whether the key sentences were shown, and whether the reader's answer was correct."""
    env = memory.unwrapped
    *_, step = iter_steps(memory, Listener(), options={"question_id": question_id})
    question_text = step.observation.replace(step.info["memory_context"], "").strip()
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"{step.info['memory_context'].strip()}\n\n{question_text}"},
    ]
    reply = client.complete(messages, max_tokens=REPLY_TOKENS).text
    return bool(env.suite.score_step(env, step)[KEY_SENTENCE_RECALL]), normalized_match(env.question, reply)


def format_accuracy(results, shown):
    correct = {
        question_id: is_correct for question_id, (was_shown, is_correct) in results.items() if was_shown == shown
    }
    return f"{format_percent(correct)}, n = {len(correct)}" if correct else "n = 0"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True, help="an OpenAI-compatible server")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--budget", type=int, default=250)
    parser.add_argument("--cache", default="runs/reader", help="the reply cache directory")
    options = parser.parse_args()
    client = ModelClient(options.model, base_url=options.base_url, cache=options.cache, timeout=600)
    results = {label: {} for label in MEMORIES}
    with extract_questions() as path:
        question_ids = choose_questions(LongMemEvalEnv(path), options.questions)
        memories = {
            label: wrapper(LongMemEvalEnv(path), budget=options.budget, tokenizer="gpt2")
            for label, wrapper in MEMORIES.items()
        }
        for completed_count, question_id in enumerate(question_ids, 1):
            for label, memory in memories.items():
                results[label][question_id] = evaluate_question(memory, question_id, client)
            print(f"{completed_count} of {len(question_ids)}", end="\r", file=sys.stderr)
    correct = {
        label: {question_id: float(outcome[1]) for question_id, outcome in outcomes.items()}
        for label, outcomes in results.items()
    }
    print(f"{options.model}, {len(question_ids)} questions")
    print_table(
        ["memory", "key-sentence recall", "accuracy", "where they were shown", "where they were not"],
        (
            [
                label,
                f"{100 * fmean(shown for shown, _ in outcomes.values()):.1f}",
                format_percent(correct[label]),
                format_accuracy(outcomes, True),
                format_accuracy(outcomes, False),
            ]
            for label, outcomes in results.items()
        ),
    )
    print(f"\nAccuracy, CTWM minus TopK: {format_difference(correct['CTWM'], correct['TopK'])}")


if __name__ == "__main__":
    main()
