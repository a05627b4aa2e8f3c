"""One daemon that holds a study of each kind, and one browser, for all of these tests."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import hpctl
from tests.report import studies
from tests.support.bench import Bench

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    """The Python client talks to this daemon too."""
    bench = Bench(tmp_path_factory.mktemp("lab"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(bench.work)
        for name in os.environ.keys() - bench.env.keys() - {"PYTEST_CURRENT_TEST"}:
            patch.delenv(name)
        for name, value in {**bench.env, "HPD_HOME": str(bench.home)}.items():
            patch.setenv(name, value)
        try:
            bench.start("--simulate-gpus=2x24GiB")
            for name, text in studies.SCRIPTS.items():
                bench.write(name, text)
            yield bench
        finally:
            bench.close()


@pytest.fixture(scope="package")
def finished(lab):
    """Gives the study of a kind, which runs when it is first asked for."""
    known = {}

    def get(kind):
        if kind not in known:
            known[kind] = hpctl.submit(studies.KINDS[kind])
            known[kind].wait(progress=False, check=False)
        return known[kind]

    return get


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a report, which must then ask for nothing and complain of nothing."""
    context = browser.new_context(viewport={"width": 1240, "height": 900}, offline=True)
    context.set_default_timeout(60_000)
    troubles = []

    def open_page(path):
        page, address = context.new_page(), path.as_uri()
        page.on("request", lambda x: x.url == address or troubles.append(x.url))
        page.on("console", lambda x: x.type in ("error", "warning") and troubles.append(x.text))
        page.on("pageerror", lambda x: troubles.append(x))
        page.goto(address)
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_page
    context.close()
    assert troubles == []
