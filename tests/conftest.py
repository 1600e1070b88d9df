import functools
import os
import shutil
from pathlib import Path

import pytest
import torch

import lens_binding as lb
import tiny

# With the store on, a test of batching or of a shortcut would compare a capture with itself.
os.environ["LENS_BINDING_STORE_GB"] = "0"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=tiny.CLASSES)
def kind(request):
    return request.param


@pytest.fixture(params=tiny.ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def lens(kind):
    """On a tiny GPT-2 that other tests use too, so leave its model as it is."""
    return tiny.lens("gpt2", kind)


@pytest.fixture
def each_lens(architecture, kind):
    return tiny.lens(architecture, kind)


@pytest.fixture(scope="session")
def pretrained():
    return functools.cache(lambda name: lb.attach(name, device="cpu", progress=False))


@pytest.fixture(scope="session")
def gpt2(pretrained):
    """The real GPT-2, as a HookedTransformer where that class exists."""
    if not tiny.HAS_HOOKED:
        return pretrained("openai-community/gpt2")
    from transformer_lens import HookedTransformer

    return lb.attach(HookedTransformer.from_pretrained("gpt2", device="cpu"), progress=False)


@pytest.fixture(scope="session")
def outside_data():
    if not os.environ.get("LENS_BINDING_DATA"):
        pytest.skip("LENS_BINDING_DATA does not name the folder of other people's data sets")
    return Path(os.environ["LENS_BINDING_DATA"])


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens HTML with no network, and fails the test on any request or script error."""
    context, problems = browser.new_context(offline=True), []

    def open_(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: r.url.startswith("http") and problems.append(r.url))
        page.goto((tmp_path / "page.html").as_uri())
        page.frames[-1].wait_for_selector("body[data-drawn]")
        assert "could not be drawn" not in page.frames[-1].inner_text("body")
        return page

    yield open_
    context.close()
    assert not problems
