"""The report of real runs, and its page in a real browser."""

import html
import json
import os
import re
import shutil

import pytest
from msgspec.structs import replace

from safelaunch.journal.policy import records as r
from safelaunch.report.page import as_page
from safelaunch.report.policy.run import NodeJournal, summarize
from safelaunch.sizes import GIB, MIB
from tests import harness
from tests.e2e.nodes import finish, start_nodes
from tests.e2e.support import DIRECT, steps_in, strain_job

SECRETS = ("hf_inTheEnvironment", "hf_inAnArgument", "passwordInAVariable", "passwordInAnArgument")
MARKUP = '"></title></svg><img src=x onerror=alert(1)><b>&amp;'
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# The page allows no script, so another one holds it in frames and measures it.
MEASURING = """<!doctype html><body><script>
function measure(frame) {
  const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
  const boxes = query => all(query).map(each => each.getBoundingClientRect().toJSON());
  const queries = ["body *", "text", ".plot", ".plot .total", ".plot .limit", ".plot .estimate",
                   ".plot .rank", ".plot .mark.bad", ".plot .mark.save", ".bands .phase"];
  const style = frame.contentWindow.getComputedStyle(page.body);
  document.getElementById(frame.name).textContent = JSON.stringify({
    boxes: Object.fromEntries(queries.map(query => [query, boxes(query)])),
    text: page.body.textContent, paper: style.backgroundColor, ink: style.color,
    foreign: all("script, img, b, link, [src], [href]").length,
  });
}
</script><pre id=wide></pre><pre id=phone></pre>
<iframe name=wide onload="measure(this)" width=1000 height=3000 srcdoc="PAGE"></iframe>
<iframe name=phone onload="measure(this)" width=340 height=3000 srcdoc="PAGE"
        style="color-scheme: dark"></iframe>"""


def report(folder, *args):
    return harness.safelaunch(["report", *args], folder).ok().stdout


def test_a_real_death_is_reported_and_no_token_is(tmp_path):
    url = f"https://me:{SECRETS[3]}@example.invalid"
    job = strain_job(hub_token=SECRETS[1], run_name=url, optim_args=f"a={url}")
    wrapper = ["sh", "-c", 'exec python "$1" "$2" "$3"', "sh", *job]
    command = ["--run-id", "night", "--launcher", "none", *wrapper, "--hub_token", SECRETS[1], url]
    env = {"HF_TOKEN": SECRETS[0], "DATA_URL": f"https://me:{SECRETS[2]}@example.invalid/"}
    harness.safelaunch(command, tmp_path, env=env | {"STRAIN": "crash=7"}).ok()

    as_json, text = report(tmp_path, "--json", "night"), report(tmp_path)
    document = json.loads(as_json)
    died, finished = document["attempts"]
    assert (document["outcome"], finished["cause"]) == ("success", "success")
    assert (died["cause"], died["phase"], died["rank"]) == ("crash", "train", 0)
    assert died["steps_lost"] == len(steps_in(tmp_path).split()) - 12 == 2
    assert finished["resumed_from"] == str(tmp_path / "out/checkpoint-4")
    assert 100 * MIB < died["peak_bytes"] < document["next_time"]["memory"]["bytes"]
    assert re.search(r"^1 .* crash +train +0 +\d+ MiB +0 to 6 +2$", text, re.MULTILINE), text

    report(tmp_path, "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "saved step 4" in page
    (journal,) = tmp_path.glob(".safelaunch/runs/*/journal.jsonl")
    everything = journal.read_text() + as_json + text + page
    assert [each for each in SECRETS if each in everything] == []


def test_a_run_is_missing_then_live_then_crashed(tmp_path):
    missing = harness.safelaunch(["report"], tmp_path)
    assert (missing.status, "no run in .safelaunch" in missing.said) == (2, True)
    assert not list(tmp_path.iterdir())

    script = "import time; open('began', 'w'); time.sleep(600)"
    running = harness.start_safelaunch([*DIRECT, "-c", script], tmp_path)
    running.wait_for(tmp_path / "began")
    assert "python is running, in attempt 1" in report(tmp_path)
    running.process.kill()
    running.finish()
    document = json.loads(report(tmp_path, "--json"))
    assert (document["state"], document["attempts"][0]["cause"]) == ("crashed", "supervisor_lost")


def test_two_real_nodes_make_one_report(tmp_path):
    script = "import os, time; time.sleep(1 if os.environ['RANK'] == '1' else 600); raise KeyError"
    assert [run.status for run in finish(start_nodes([tmp_path] * 2, ["-c", script]))] == [1, 1]
    document = json.loads(report(tmp_path, "--json"))
    assert [(each["node"], each["peak_bytes"] > 0) for each in document["nodes"]] == [
        (0, True),
        (1, True),
    ]
    assert [(each["cause"], each["rank"]) for each in document["attempts"]] == [("script_error", 1)]


def node_journal(node):
    """It fills its 64 GiB and is killed, then finishes in half of that."""

    def climb(phase, *sizes_gib):
        ranks = range(8 * node, 8 * node + 8)
        return [
            r.Sampled(gib * GIB, 64 * GIB, phase, gib, {n: gib * GIB // (10 + n) for n in ranks})
            for gib in sizes_gib
        ]

    past = [
        r.RunOpened(1, f"script{MARKUP}", 0),
        r.Launched(1, f"host{MARKUP}", "", {}),
        r.Joined("id", node, 2),
        r.Estimated({"load": 20 * GIB, "train": 32 * GIB}),
        r.AttemptBegan({}, [], None),
        *climb("load", 1, 10, 20),
        *climb("train", 30, 40),
        r.Saved(1, f"/out/{'long' * 40}", 0, 40, 16, {}, ""),
        *climb("train", 50, 64),
        r.AttemptEnded("out_of_memory", {}, {"prefetch": 1}, "train", 3, 64, sign="cgroup_kill"),
        r.AttemptBegan({"prefetch": 1}, [f"change{MARKUP}"], f"/out/{'long' * 40}"),
        *climb("load", 1, 20),
        *climb("train", 30, 32, 32),
        r.AttemptEnded("success", {"prefetch": 1}, {"prefetch": 1}, limit_source=MARKUP),
        r.LaunchEnded("success"),
    ]
    timed = [replace(each, time_s=1.8e9 + 900 * index) for index, each in enumerate(past)]
    return NodeJournal(f"runs/key-{node + 1}", timed)


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """What Chromium lays out, in a wide light window and on a dark phone."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium: apt-get install chromium")
    folder = tmp_path_factory.mktemp("browser")
    page = as_page(summarize([node_journal(0), node_journal(1)]))
    (folder / "frames.html").write_text(MEASURING.replace("PAGE", html.escape(page)))
    flags = [*CHROMIUM_FLAGS.split(), f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = harness.run([chromium, *flags, (folder / "frames.html").as_uri()], folder).ok().stdout
    found = dict(re.findall(r'<pre id="(\w+)">(.+?)</pre>', dom))
    return {name: json.loads(html.unescape(found[name])) for name in ("wide", "phone")}


def test_users_text_stays_text_and_nothing_is_fetched(views):
    assert views["wide"]["foreign"] == 0
    assert all(name + MARKUP in views["wide"]["text"] for name in ("script", "host", "change"))


@pytest.mark.parametrize("name", ["wide", "phone"])
def test_each_node_has_a_chart_that_is_true_to_scale(views, name):
    boxes = {query.removeprefix(".plot "): each for query, each in views[name]["boxes"].items()}
    assert [len(boxes[each]) for each in (".plot", ".rank", ".mark.save")] == [2, 16, 2]
    assert [each["width"] > 0 for each in boxes[".bands .phase"]] == [True] * 8
    for node, plot in enumerate(boxes[".plot"]):
        total, limit, estimate, kill = (
            boxes[each][node] for each in (".total", ".limit", ".estimate", ".mark.bad")
        )
        assert total["top"] == pytest.approx(limit["top"], abs=1)
        assert kill["top"] < limit["top"] < kill["bottom"]
        assert estimate["top"] == pytest.approx((limit["top"] + plot["bottom"]) / 2, abs=1)


def test_the_page_fits_a_phone_and_follows_its_dark_mode(views):
    wide, phone = views["wide"], views["phone"]
    shown = [each for each in phone["boxes"]["body *"] if each["width"]]
    assert all(each["left"] >= 0 and each["right"] <= 340 for each in shown)
    assert min(each["height"] for each in phone["boxes"]["text"]) >= 12

    def is_low_memory(colour):
        return min(map(int, re.findall(r"\d+", colour))) > 200

    shades = [is_low_memory(view[part]) for view in (wide, phone) for part in ("paper", "ink")]
    assert shades == [True, False, False, True]
