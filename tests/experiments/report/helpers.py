"""Memories, runs and page parsers for the report tests."""

import html
import json
import re
from base64 import b64decode
from unittest.mock import patch
from xml.etree import ElementTree

from ctwm_gym.experiments import Execution, Spec, compare, run_experiment
from ctwm_gym.experiments.report import viewer, write_report
from ctwm_gym.experiments.report.cases import rank_cases
from ctwm_gym.experiments.report.summary import summarize_block
from ctwm_gym.memory import Policy, Recall, pack

SERIAL = Execution(workers=1)


class RaisingMemory(Policy):
    def recall(self, percept, budget):
        if self.store.step > 3:
            raise ZeroDivisionError("<b>broken</b>")
        return pack([], budget)


class FreeTextMemory(Policy):
    """Writes a sentence.

    It is always the same.
    """

    def recall(self, percept, budget):
        return Recall("\nI recall 1 + 1.", 7)


def render_report(directory, max_audits=0, **options):
    """Audit charts dominate the rendering time, so a test opts in to them."""
    with patch("ctwm_gym.experiments.report.page.MAX_AUDITS", max_audits):
        return write_report(directory, **options).read_text(encoding="utf-8")


def run_spec(tmp_path, **spec):
    return run_experiment(Spec(**spec), tmp_path / "run", SERIAL)


def read_cases(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def serialize_cases(run):
    """Return the viewer's cases after a JSON round trip."""
    cases = rank_cases(run, compare(run).blocks[0])
    return json.loads(json.dumps(viewer.build_viewer([("block", cases)]).cases))


def get_steps(case, memory=0):
    """Return one memory's steps by step index, with string indexes resolved."""
    steps = {}
    for (*_, number), step in zip(case["keys"], case["episodes"][memory]["steps"], strict=True):
        if step:
            steps[number] = step | {
                name: case["strings"][step[name]] for name in ("observation", "pinned", "core", "tail")
            }
            steps[number]["fields"] = {name: (case["strings"][text], badge) for name, text, badge in step["fields"]}
    return steps


def summarize(run, baseline=None):
    comparison = compare(run, baseline)
    return summarize_block(run, comparison.blocks[0], comparison.comparisons)


def run_quiz(tmp_path, lists, **spec):
    (tmp_path / "lists.txt").write_text("\n".join(lists))
    return run_spec(tmp_path, envs="tests.experiments.custom_components:Quiz-v0", data=tmp_path / "lists.txt", **spec)


def read_table_rows(page):
    page = re.sub(" <small>.*?</small>|<wbr>", "", page)
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    return [[html.unescape(cell) for cell in re.findall(r"<t[hd][^>]*>(.*?)</t", row, re.DOTALL)] for row in rows]


def read_section_ids(page):
    return re.findall(r'<h2 id="(\w+)"', page)


def get_curves(figure):
    lines = figure.axes[0].get_lines()
    return {line.get_label(): line.get_xydata().tolist() for line in lines if not line.get_label().startswith("_")}


def read_chart_texts(page):
    """Return the text elements of each embedded SVG, by its alt text."""
    images = re.findall(r'<img alt="(.*?)" src="data:image/svg\+xml;base64,(.*?)"', page)
    return {
        html.unescape(name): {element.text for element in ElementTree.fromstring(b64decode(data)).findall(".//{*}text")}
        for name, data in images
    }


def write_log(directory, results, last_arguments):
    """Write one episode in which a tool returns each of `results`, and a last call has `last_arguments`."""

    def make_call(call_id, arguments):
        function = {"name": "run", "arguments": json.dumps(arguments)}
        return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}

    messages = [{"role": "user", "content": "Deploy the service."}]
    for index, result in enumerate(results):
        messages += [make_call(str(index), {}), {"role": "tool", "tool_call_id": str(index), "content": result}]
    path = directory / "log.jsonl"
    path.write_text(json.dumps({"messages": [*messages, make_call("last", last_arguments)]}))
    return path


def read_downloads(page):
    """Return the content of each table download, by file name."""
    links = re.findall(r'download="([^"]+)" href="data:[^,]+,([^"]+)"', page)
    return {name: b64decode(data).decode("utf-8-sig") for name, data in links}
