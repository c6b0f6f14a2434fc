"""Make the manual's screenshots of the three pages, from synthetic images. It needs `make test-tools`."""

import argparse
import io
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from demur.apps.label.server import label_app
from demur.apps.web import offered_bundles, web_app
from demur.apps.web.examples import example_files
from demur.bundle.folder import Bundle
from demur.pages.server import Guard, launch_token, listen, server_for
from demur.site.folder import create_site
from demur.site.reporter import Reporter
from demur.site.serving import serving
from demur.site.spool import Spool

DOCS = Path(__file__).resolve().parents[1] / "docs"


@contextmanager
def served(app: Guard) -> Iterator[str]:
    server = server_for(app)
    with listen(0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield app.link(f"http://127.0.0.1:{listener.getsockname()[1]}/")
        finally:
            server.should_exit = True
            thread.join()


def press(page: Page, *keys: str) -> None:
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false]")


def save(page: Page, path: Path) -> None:
    """With a palette, which makes the file a third of the size."""
    expect(page.locator(".tools output")).to_contain_text("%")
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)
    print(f"Wrote {path}")


def draw_reading(page: Page, out: Path) -> None:
    with served(web_app(offered_bundles(["bone_findings"]), 500)) as address:
        page.goto(address)
        page.get_by_role("button", name="limbs").click()
        expect(page.locator("#summary")).to_contain_text("4 studies")
        save(page, out / "reading_page.png")


def draw_labelling(page: Page, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in example_files("knees").items():
            Path(folder, name).write_bytes(content)
        with label_app(Bundle.find("knee_kl"), Path(folder), None) as app, served(app) as address:
            for number, grades in ((1, "00"), (3, "21"), (2, "14")):
                page.goto(f"{address}&image=synthetic-knees-{number}.dcm")
                page.wait_for_selector("body[aria-busy=false]")
                if not page.input_value("#annotator"):
                    press(page, *"AB", "Enter")
                press(page, *grades, *["Enter"] * (number != 2))
            save(page, out / "labelling_page.png")


def draw_worklist(page: Page, out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"node": {"port": 0, "quiet_seconds": 0}, "page": {"port": 0}}
        site = create_site(Path(folder, "site"), [Bundle.find("knee_kl")], settings)
        spool, reporter = Spool(site), Reporter(site)
        for content in example_files("knees").values():
            spool.store(content, "PACS")
        while reporter.report_due():
            pass
        with serving(site, token := launch_token()) as (_, address):
            page.goto(f"{address}/?token={token}")
            page.get_by_label("Your name").fill("Dr Ames")
            page.keyboard.press("Enter")
            page.wait_for_selector(".question")
            press(page, *"00", "Enter", "1")
            page.select_option("#to_read", "false")
            expect(page.locator(".entries")).to_contain_text("Read: ")
            save(page, out / "site_worklist.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS, help="the folder for the pictures")
    out = parser.parse_args().out
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for draw in (draw_reading, draw_labelling, draw_worklist):
            with browser.new_context(viewport={"width": 1360, "height": 760}) as context:
                context.set_default_timeout(120_000)
                draw(context.new_page(), out)


if __name__ == "__main__":
    main()
