"""report.html, as a real browser shows it, and the model card."""

import os
import shutil

import pytest
from huggingface_hub import ModelCard

from halotune.cli import main
from tests.support import tiny
from tests.support.runs import PLAINLY, Run

ATTACK = "</div><img src=x onerror=alert(1)><script>alert(2)</script> {{ 7 * 7 }}"
GOOD = {"lr": 0.003, "n_epochs": 3, "model.batch_size": 16, "eval_every": 80}
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program and not os.getenv("CI"):
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a report, and afterwards checks that it fetched nothing and ran nothing."""
    page, events = browser.new_page(), []
    page.on("request", lambda request: request.url.endswith("report.html") or events.append(request.url))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: events.append(message.text))

    def visit(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield visit
    page.close()
    assert events == []


def test_a_good_run(train, show, tmp_path):
    held_out = [pair | {"prompt": ATTACK + pair["prompt"]} for pair in tiny.sample_pairs(20, start=100)]
    data = {"test_datasets": [tiny.write_jsonl(tmp_path / "test.jsonl", held_out)]}
    run = train("kto", tiny.sample_pairs(40), GOOD | data | {"exp_name": "'<b>'"})
    run = Run(run.folder.with_name("<b>"))
    page = show(run.folder)
    verdict = page.locator(".verdict")
    assert "The weights changed, and the held-out loss improved." in verdict.inner_text()
    assert f"{run.summary['changed_parameters']:,} of" in verdict.inner_text()
    assert verdict.bounding_box()["y"] < 100

    for title, metric in (("Loss", "loss"), ("Rewards", "rewards/chosen"), ("KL estimate", "kl_raw")):
        line = page.get_by_role("img", name=title, exact=True).locator("polyline").first
        heights = [float(point.split(",")[1]) for point in line.get_attribute("points").split()]
        values = [step[metric] for step in run.steps]
        scale = (min(heights) - max(heights)) / (max(values) - min(values))
        assert heights == pytest.approx([max(heights) + scale * (value - min(values)) for value in values], abs=0.2)
        assert line.bounding_box()["width"] > 200

    assert page.locator(".replies th").all_inner_texts() == ["Prompt", "Before", "After"]
    assert page.locator(".replies td").first.inner_text() == held_out[0]["prompt"]
    assert page.locator("img, script, b").count() == 0
    assert "50% of the training rows are desirable" in page.inner_text("body") and "peak memory" in page.inner_text(
        "body"
    )
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_bad_runs_say_so_and_compare_on_one_page(train, fails, show, tmp_path):
    pairs = tiny.sample_pairs(12)
    flipped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in pairs]
    train("dpo", pairs, GOOD | {"test_datasets": [tiny.write_jsonl(tmp_path / "test.jsonl", flipped)]})
    train("sft", pairs, PLAINLY)
    fails("sft", pairs, PLAINLY | {"lr": 1e-30, "n_epochs": 3}, status=1)
    assert "The weights did not change" in show(tmp_path / "runs/run2").inner_text(".verdict.bad")

    main(["mode=report", f"cache_dir={tmp_path}/runs", f"runs=[run0,run1,{tmp_path}/runs/run2]", "exp_name=all"])
    page = show(tmp_path / "runs/all")
    assert page.locator(".verdict h2").all_inner_texts() == [
        "The weights changed, but the held-out loss did not improve.",
        "The weights changed, but there are no held-out metrics to compare.",
        "The run failed.",
    ]
    doubts = page.locator(".verdict").first.inner_text()
    assert all(
        words in doubts for words in ("no better than chance", "in both the training and the test", "only 3 steps")
    )
    assert page.get_by_role("img", name="Loss", exact=True).locator("polyline").count() == 4
    assert page.get_by_role("row", name="loss.name").first.locator("td").all_inner_texts() == ["dpo", "sft", "sft"]


def test_the_model_card_has_the_command_data_and_figures_and_no_path(train, tmp_path):
    run = train("dpo", tiny.sample_pairs(20), {"lr": 0.003, "test_fraction": 0.2, "model.use_peft": True})
    card = ModelCard.load(run.folder / "FINAL/README.md")
    assert card.data.library_name == "transformers" and "dpo" in card.data.tags
    assert "halotune loss=dpo model=hf" in card.text and "'datasets=[data0.jsonl]'" in card.text
    assert "| train | 16 | 16 |" in card.text
    assert f"| loss | 0.6931 | {run.summary['eval_after']['eval/loss']:.4g} |" in card.text
    assert str(tmp_path.parent) not in card.content
