"""Results and figures draw in JupyterLab, and in an output frame of their own, as Colab has."""

import html
import json
import os
import secrets
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect

import lens_binding as lb
import tiny

pytestmark = [pytest.mark.browser, pytest.mark.skipif(tiny.HAS_HOOKED, reason="once is enough")]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def result():
    return tiny.lens().run("circuits", preset="tiny")


@pytest.fixture
def jupyter_lab(tmp_path):
    """The address of a server on loopback, which serves `tmp_path` and keeps its settings there."""
    token, names = secrets.token_hex(), ("CONFIG", "DATA", "RUNTIME")
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in names}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
    ]
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "jupyterlab", *options, *offline]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | private) as server:
        try:
            while not (started := list(tmp_path.glob("RUNTIME/jpserver-*.json"))):
                assert server.poll() is None
                time.sleep(0.2)
            time.sleep(1)
            yield json.loads(started[0].read_text())["url"] + "lab/tree/{}?token=" + token
        finally:
            server.terminate()


def assert_drawn(output, *, plots):
    report = output.frame_locator("iframe[title='Lens Binding report']")
    expect(report.locator("body[data-drawn] canvas").first).to_be_visible()
    if plots:
        expect(report.locator(".heatmaplayer image").first).to_be_visible()
    expect(report.locator("body")).not_to_contain_text("could not be drawn")


@pytest.mark.slow
def test_in_jupyter_lab(result, browser, jupyter_lab, tmp_path):
    result.save(tmp_path / "run")
    cell = nbformat.v4.new_code_cell("import lens_binding as lb\nlb.load('run')")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "a.ipynb")
    with browser.new_page() as page:
        page.goto(jupyter_lab.format("a.ipynb"))
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.locator(".jp-Cell .cm-content").click()
        page.keyboard.press("Control+Enter")
        assert_drawn(page, plots=True)


@pytest.mark.parametrize("whole", [True, False], ids=["a result", "a figure"])
def test_in_an_isolated_frame(result, browser, whole):
    shown = result if whole else lb.draw_attention(tiny.lens(), "Then Tom left", [(0, 1)])
    output = html.escape(shown._repr_html_())
    with browser.new_page(offline=True) as page:
        page.set_content(f'<iframe sandbox="allow-scripts" width=1000 srcdoc="{output}"></iframe>')
        assert_drawn(page.frame_locator("iframe"), plots=whole)
