"""The report in headless Chromium, opened from a local file."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from ctwm_gym.experiments import Execution, Spec, compare, run_experiment
from ctwm_gym.experiments.exports import write_tables
from ctwm_gym.experiments.report import write_report
from tests.envs.alfworld.games import tiny_games  # noqa: F401
from tests.envs.longmemeval.sample import make_record, write_questions
from tests.experiments.report.helpers import RaisingMemory, write_log
from tests.model_server import ModelServer

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

MARKUP = '</script><!--<img class=injected src=x.png onerror="document.title=1"> {{7*7}} &amp; $\\frac$ 语'
LABEL = f"{MARKUP}\x01"
KEY = "sk-never-in-a-report"
PHONE_WIDTH, PAPER_WIDTH = 390, 718
"""In pixels. The second is A4 with margins of 1 cm."""
SERIAL = Execution(workers=1, cache=False)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def open_report(browser):
    """Return a function that opens a run's report. The test fails if the page raises an error or makes a request."""
    pages, errors = [], []

    def open_page(run, fragment="", **options):
        pages.append(page := browser.new_page(offline=True, **options))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or errors.append(request.url))
        page.goto((run.path / "report.html").as_uri() + fragment)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


def run_and_report(spec, directory, max_audits=0):
    run = run_experiment(spec, directory / "run", SERIAL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "ctwm_gym.experiments.report.page.MAX_AUDITS", max_audits
        )  # Audit charts dominate the rendering time.
        write_report(run.path)
    return run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A mock model plays Graph World and two questions, under three memories."""
    directory = tmp_path_factory.mktemp("browser")
    turns = {"2023-04-10T11:00": [f"*My ferret is called {MARKUP}", "Noted."]}
    questions = [
        make_record("easy_abs", "single-session-user", "What is my cat called?", "unknown", turns),
        make_record("ferret", "single-session-user", "What is my ferret called?", "Juniper", turns),
    ]
    reply = f"Thought: {MARKUP}\ud800\nAction: a0\nPrediction: s1\nConfidence: 0.5\nEvidence: 1"
    with ModelServer(reply) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        spec = Spec(
            envs=[{"name": "graph-world", "n_states": 10, "label": "world"}, "longmemeval"],
            data=write_questions(directory, questions),
            memories=[{"name": "ctwm", "label": LABEL}, "full-history", "none"],
            seeds=1,
            steps=24,
            model="mock",
            base_url=server.base_url,
        )
        return run_and_report(spec, directory, max_audits=1)


def get_position(page):
    return page.text_content("#position")


def test_recorded_text_is_not_parsed_as_markup(run, open_report):
    """The content security policy is bypassed, so only escaping is tested."""
    page = open_report(run, bypass_csp=True)
    page.select_option("#left", index=0)
    page.locator("#slider").fill("13")
    step = list(run.steps(run.episodes[0]))[13]
    shown = page.locator(".memory").first.locator("pre").all_text_contents()
    assert " ".join(shown).split() == step.memory.split()
    (call,) = step.decision.calls
    # A lone surrogate reaches Python only inside JSON.
    texts = json.loads(page.evaluate("JSON.stringify(document.querySelector('.call').textContent)"))
    assert all(text in texts for text in (call.reply, *(message["content"] for message in call.messages)))
    page.select_option("#block", index=1)
    assert f"My ferret is called {MARKUP}" in page.text_content(".core")
    assert page.locator(".injected").count() == 0
    assert page.evaluate("[...document.images].every((element) => element.naturalWidth)")
    assert KEY not in page.content()


def test_question_shows_answers_and_evidence(run, open_report):
    page = open_report(run)
    page.select_option("#block", index=1)
    assert page.locator("#case option").first.text_content() == "[memories disagree] single-session-user: ferret"
    bad, good = page.locator(".outcome").all()
    assert bad.locator("dd").all_text_contents()[:3] == ["What is my ferret called?", "Juniper", "a0"]
    assert [panel.locator(".evidence .badge").text_content() for panel in (good, bad)] == ["shown", "missed"]
    assert page.locator(".outcome h4 .badge").all_text_contents() == [
        "evidence recall: no",
        "evidence recall: yes",
    ]
    for text in ("Reward", "First hint", "led from state"):
        assert text not in " ".join(page.locator(".outcome dt, .memory .note").all_text_contents())


def test_game_shows_result_and_actions(tmp_path, tiny_games, open_report):  # noqa: F811
    run = run_and_report(Spec(envs="alfworld", data=tiny_games, memories="ctwm,none", steps=3), tmp_path)
    page = open_report(run)
    assert "lost" in page.text_content("#results-by-memory")
    episode = next(
        episode for episode in run.select(memory=page.input_value("#left")) if episode.unit == page.input_value("#case")
    )
    actions = [step.action for step in run.steps(episode) if step.action]
    items = page.locator(".actions").first.locator("li")
    assert items.evaluate_all("(items) => items.map((item) => item.childNodes[1].textContent)") == actions
    items.nth(1).click()
    assert get_position(page) == "Step 1"
    assert page.locator(".outcome .bad").count() == 0


def test_jump_button_visits_only_differing_steps(run, open_report):
    page = open_report(run)
    page.select_option("#left", "full-history")
    page.select_option("#right", "none")
    differing = [
        step.index
        for step in run.steps(run.select("world", "full-history")[0])
        if any((hint.state, hint.action) == (step.percept.state, step.action) for hint in step.shown)
    ]
    assert 3 <= len(differing) < 24
    page.locator("#slider").fill("0")
    for index in [*differing, differing[0]]:
        page.press("#next-outcome", "Enter")
        assert get_position(page) == f"Step {index}"


def test_url_fragment_restores_memories_and_step(run, open_report):
    page = open_report(run)
    page.locator("#slider").fill("17")
    page.select_option("#left", "none")
    page.select_option("#right", index=0)
    for tab in (page, open_report(run, "#" + page.url.partition("#")[2])):
        assert (tab.input_value("#left"), tab.input_value("#right"), get_position(tab)) == ("none", LABEL, "Step 17")
    page.goto(page.url.replace("step=17", "step=5"))
    playwright.expect(page.locator("#position")).to_have_text("Step 5")
    stale = open_report(
        run, "#" + page.url.partition("#")[2].replace("left=none", "left=gone").replace("step=5", "step=x")
    )
    assert stale.locator(".memory").count() == 2


def test_step_buttons_keep_focus_at_either_end(run, open_report):
    page = open_report(run)
    for button, start, end in (("next", "23", "Step 24"), ("previous", "1", "Step 0")):
        page.locator("#slider").fill(start)
        page.focus(f"#{button}")
        for _ in range(3):
            page.keyboard.press("Enter")
        assert (get_position(page), page.evaluate("document.activeElement.id")) == (end, button)


def test_every_download_is_reachable_by_keyboard(run, open_report, tmp_path):
    write_tables(compare(run), tmp_path)
    page = open_report(run)
    page.evaluate("document.querySelectorAll('details').forEach((element) => (element.open = true))")
    links = page.locator("a[download]").count()
    assert links == 3 * page.locator(".table").count() + page.locator("img").count()
    focused = []
    while len(focused) < links:
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement !== document.body"), "The tab key passed over a link."
        if name := page.evaluate("document.activeElement.download"):
            focused.append(name)
    assert {name for name in focused if not name.endswith(".svg") and "by-suite" not in name} == {
        file.name for file in tmp_path.iterdir()
    }
    for name in [*focused[4:7], focused[-1]]:
        with page.expect_download() as download:
            page.press(f"a[download='{name}']", "Enter")
        assert download.value.suggested_filename == name
        content = download.value.path().read_bytes()
        if name.endswith(".svg"):
            assert ElementTree.fromstring(content).tag.endswith("svg")
        else:
            assert content == (tmp_path / name).read_bytes()


def test_row_labels_stay_visible_at_phone_width(run, open_report):
    page = open_report(run, viewport={"width": PHONE_WIDTH, "height": 800})
    page.evaluate("document.querySelectorAll('details').forEach((element) => (element.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
    table = page.locator(".tables .scroll").first
    assert table.evaluate("(box) => { box.scrollLeft = 9999; return box.scrollLeft }") > 100
    name, last = (table.locator(cell).last.bounding_box() for cell in ("tbody th", "td"))
    assert 0 <= name["x"] < name["x"] + name["width"] <= last["x"] < last["x"] + last["width"] <= PHONE_WIDTH


def test_printed_wide_table_fits_and_keeps_every_cell(tmp_path, open_report):
    spec = Spec(envs="graph-world,n_states=10", memories="ctwm,graph", seeds=2, steps=8, trials=16)
    page = open_report(run_and_report(spec, tmp_path), viewport={"width": PAPER_WIDTH, "height": 1000})
    on_screen = page.locator("td:visible").all_text_contents()
    page.emulate_media(media="print")
    assert page.locator(".print-only table:visible").count() > 1
    assert sorted(page.locator("td:visible").all_text_contents()) == sorted(on_screen)
    edges = page.locator("table:visible").evaluate_all(
        "(all) => all.map((element) => element.getBoundingClientRect().right)"
    )
    assert max(edges) <= PAPER_WIDTH


def test_log_step_shows_each_need_at_every_budget_with_its_source(tmp_path, open_report):
    arguments = {"region": "eu-west-9", "note": "lorem " * 4000}
    results = ["Nothing yet.", "The region is eu-west-9 today.", "filler text " * 60, "/srv"]
    log = write_log(tmp_path, results, arguments)
    run = run_and_report(Spec(envs="logs", data=log, memories="sliding-window,none", budget="16,512"), tmp_path)
    page = open_report(run)
    assert page.locator(".evidence .badge").all_text_contents() == ["missed", "shown"]
    assert get_position(page) == "Step 4"
    assert arguments["note"] in page.text_content(".outcome dd")
    assert page.text_content(".need > p") == "eu-west-9"
    assert page.text_content(".need details") == f"From the observation of step 2{results[1]}"
    assert [row.locator("th, td").all_text_contents() for row in page.locator(".need tr").all()] == [
        ["budget", "16", "512"],
        ["sliding-window", "missed", "shown"],
        ["none", "missed", "missed"],
    ]
    page.locator(".need button").last.click()
    assert (page.input_value("#left"), get_position(page)) == ("none@512", "Step 4")


def test_step_controls_stay_visible_and_navigation_keeps_the_url_fragment(run, open_report):
    page = open_report(run, viewport={"width": 1200, "height": 600})
    page.locator("#slider").fill("17")
    page.locator(".call").first.evaluate("(element) => element.scrollIntoView()")
    playwright.expect(page.locator("#next")).to_be_in_viewport(ratio=1)
    page.click("nav >> text=Setup")
    playwright.expect(page.locator("#setup")).to_be_in_viewport()
    page.reload()
    assert get_position(page) == "Step 17"


def test_failed_episode_opens_first_with_its_error(tmp_path, open_report):
    page = open_report(run_and_report(Spec(memories=["graph", RaisingMemory], seeds=1, steps=10), tmp_path))
    assert page.input_value("#left") == "RaisingMemory"
    assert page.text_content(".summary .bad").startswith("ZeroDivisionError: <b>broken</b>")
    page.locator("#slider").fill("9")
    assert "ended before this step" in page.text_content("#step")
