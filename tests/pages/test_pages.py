"""The report pages, in a real browser, on a phone and on a wide screen."""

import json
import re
import shutil
from pathlib import Path

import pytest

from stepbench import cli
from stepbench.compare.comparison import Observed, Pair
from stepbench.core import record
from stepbench.core.record import Result
from stepbench.gate import verdict
from stepbench.gate.policy import Limits
from stepbench.gate.record import Case, Gate, Revision
from stepbench.measure.profiling import Operator, Profile
from stepbench.measure.roofline import Work

playwright_api = pytest.importorskip("playwright.sync_api")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

ROOT = Path(__file__).resolve().parents[2]
PHONE, TABLET, WIDE = 360, 800, 1280
KERNEL = "void at::native::vectorized_elementwise_kernel<4, " + "at::native::CUDAFunctor_add<float>," * 12
LONG_WORD = "a_very_long_name_" * 9
TRACEBACK = f'Traceback:\n  File "/{LONG_WORD}/model.py", line 3\nValueError: <b>no</b>'
# Text that is off the screen or too small to read, and tables that have to be scrolled.
UNREADABLE = """() => {
    const found = [];
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const range = document.createRange();
        range.selectNode(texts.currentNode);
        const box = range.getBoundingClientRect();
        const text = texts.currentNode.data.trim();
        if (text && box.width && (box.left < 0 || box.right > innerWidth || box.height < 12))
            found.push(text.slice(0, 60));
    }
    for (const part of document.querySelectorAll('html, .scroll'))
        if (part.scrollWidth > part.clientWidth) found.push('scrolls: ' + part.innerText.slice(0, 60));
    return found;
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a record, which is a file or a document."""
    page = browser.new_page(viewport={"width": WIDE, "height": 800})

    def open_page(source):
        if isinstance(source, dict):
            (tmp_path / "record.json").write_text(json.dumps(source))
            source = tmp_path / "record.json"
        assert cli.main(["show", str(source), "--html", str(tmp_path / "page.html")]) == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()


def gate(head_seconds=(0.0263,) * 20, timing="stretches", head_status="ok", **head):
    def observed(**fields):
        return Observed(**{"seconds": [0.0263] * 20, "peak_bytes": 100, "sync_sites": {}} | fields)

    def result(seconds):
        return Result("toy/train", seconds=list(seconds), timing=timing, device={"type": "cpu"})

    pairs = [Pair(observed(), observed(seconds=list(head_seconds), **head), block=2) for _ in range(6)]
    case = Case(result([0.0263]), result(head_seconds), pairs, name="toy/train", limits=Limits())
    if head_status == "error":
        case.pairs = []
        case.head = failed(Result)
    sides = Revision("main", "a" * 40, "Before", None), Revision("topic", "b" * 40, "After", None)
    return verdict.document(Gate(*sides, {"commit": "c" * 40, "dirty": True}, [case]))


def failed(kind):
    return kind(f"toy/{LONG_WORD}", status="error", reason="ValueError: <b>no</b>", details=TRACEBACK)


def gpu_profile():
    return Profile(
        "toy/train",
        seconds=[0.05] * 8,
        device={"type": "cuda", "name": "NVIDIA H100"},
        stage_seconds={"forward": [0.02], LONG_WORD: [0.03]},
        stage_syncs={"forward": {f"{LONG_WORD}/model.py:3": 1}},
        sync_sites={f"{LONG_WORD}/model.py:3": 1},
        gpu_busy_seconds=0.04,
        heaviest=[Operator(f"{KERNEL}{end}>", 0.01, 120) for end in ("float", "half")],
        work=[Work("aten::mm", KERNEL, "bf16", 0.01, 120, 6 * 10**12, 10**10)],
    )


def document(command, *results):
    return record.document(command, {}, record.encode(list(results)))


STORED = [
    ROOT / f"tests/stable/{name}-1.json" for name in ("run", "gate", "ddp", "profile", "recipe", "sweep")
]
PUBLISHED = [*sorted(ROOT.glob("docs/records/*.json")), *sorted(ROOT.glob("tests/pages/gpu-run-*.json"))]
FAILED = {
    "failed run": document("run", failed(Result)),
    "failed profile": document("profile", failed(Profile)),
    "failed gate": gate(head_status="error"),
}
RECORDS = {path.name: path for path in STORED + PUBLISHED} | FAILED
RECORDS["GPU profile"] = document("profile", gpu_profile())


@pytest.mark.parametrize("name", RECORDS)
def test_every_text_can_be_read_at_any_width(show, name):
    page = show(RECORDS[name])
    for width in (PHONE, TABLET, WIDE):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(UNREADABLE) == [], width


@pytest.mark.parametrize("name", FAILED)
def test_a_failure_shows_its_cause_as_text(show, name):
    text = show(FAILED[name]).inner_text("body")
    assert "ValueError: <b>no</b>" in text and "model.py" in text


def summary_row(page):
    return page.locator(".scroll tr").nth(1).locator("td").all_inner_texts()


def test_the_gates_row_names_the_check_that_failed_in_colour(show):
    def colour(page):
        return page.locator(".scroll td span").evaluate("cell => getComputedStyle(cell).color")

    page = show(gate(sync_sites={"model.py:3": 1}))
    assert summary_row(page)[:5] == ["toy/train", "regression (syncs)", "26.3 ms", "26.3 ms", "+0.0%"]
    red = colour(page)
    plain = page.evaluate("getComputedStyle(document.body).color")
    assert len({plain, red, colour(show(gate()))}) == 3


@pytest.mark.parametrize("timing", ["stretches", "single steps"])
@pytest.mark.parametrize("steps", [[0.03, 0.03, 0.03, 0.2] * 5, [0.03, 0.2] * 3 + [0.03] * 14])
def test_the_gates_two_times_give_its_change(show, timing, steps):
    _, _, base, head, change, _ = summary_row(show(gate(steps, timing)))
    ratio = float(head.removesuffix(" ms")) / float(base.removesuffix(" ms"))
    assert ratio == pytest.approx(1 + float(change.removesuffix("%")) / 100, rel=0.005)


def test_the_gates_environment_names_its_sides_and_not_the_checkout(show):
    environment = show(gate()).inner_text("body").partition("Environment")[2]
    assert "main (aaaaaaaaaa)" in environment and "topic (bbbbbbbbbb)" in environment
    assert "ccc" not in environment and "dirty" not in environment


def test_the_recipes_chart_holds_every_interval_whole(show):
    page = show(ROOT / "docs/records/recipe-micropllm-opt-in.json")
    faster, slower, _ = (interval.bounding_box() for interval in page.locator(".interval").all())
    # 1.57 to 2.46 and 0.70 to 1.02, on a logarithmic axis
    assert faster["width"] / slower["width"] == pytest.approx(0.449 / 0.376, rel=0.03)
    chart = page.locator("svg").first.bounding_box()
    assert chart["x"] - 1 <= slower["x"] and faster["x"] + faster["width"] <= chart["x"] + chart["width"] + 1


@pytest.mark.parametrize("synchronised", [True, False])
def test_a_cpu_profile_does_not_speak_of_a_gpu(show, synchronised):
    stored = json.loads((ROOT / "tests/stable/profile-1.json").read_text())
    stored["benchmarks"][0]["synchronised"] = synchronised
    assert not re.search("GPU|kernel|launch", show(stored).inner_text("body").partition("Environment")[0])


def test_kernels_that_differ_only_at_the_end_can_be_told_apart(show):
    text = show(RECORDS["GPU profile"]).inner_text("body")
    assert f"{KERNEL}float>" in text and f"{KERNEL}half>" in text and "GPU is busy for 40.0 ms" in text
