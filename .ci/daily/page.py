"""Uses the chat page, and reads a plan's page, in a real browser at a desktop's size and at a phone's."""

import base64
import json
import shutil
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, Route, expect, sync_playwright
from serving import Server, serving

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b></div><script>document.title=2</script>'
CODE = "print('" + "long " * 60 + "')\n"
MARKDOWN = f"# Title\n\n**Strong** ![picture](http://127.0.0.1:1/p.png)\n\n```python\n{CODE}```\n\na|b\n-|-\n1|2"
CHAT = "**/v1/chat/completions"
STORED_IMAGES = """new Promise((resolve) => indexedDB.open("powerinfer").onsuccess = ({ target }) => {
    target.result.transaction("images").objectStore("images").count().onsuccess = (event) => resolve(event.target.result);
})"""
SIZES: list[dict[str, Any]] = [
    {"viewport": {"width": 1280, "height": 800}},
    {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True},
]
expect.set_options(timeout=60_000)


def say(page: Page, text: str) -> Any:
    """Returns the request."""
    page.fill("#prompt", text)
    with page.expect_request(CHAT) as request:
        page.dblclick("#send")
    expect(page.locator("#send")).to_be_enabled()
    return request.value.post_data_json


def supply(page: Page, delta: dict[str, str]) -> None:
    """Stands in for the next reply, since the fixtures cannot be made to write just anything."""
    events = f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\ndata: [DONE]\n\n"
    page.route(CHAT, lambda route: route.fulfill(content_type="text/event-stream", body=events), times=1)


def contents(request: Any) -> list[str]:
    return [message["content"] for message in request["messages"]]


def assert_fits(page: Page) -> None:
    assert page.evaluate("[...document.querySelectorAll('html, main')].every((e) => e.scrollWidth <= e.clientWidth)")


def check_key(page: Page) -> None:
    for words, key in [("needs its API key", "wrong"), ("key is wrong", "secret")]:
        expect(page.locator("#error")).to_contain_text(words)
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#error")).to_be_hidden()


def check_settings(page: Page) -> None:
    expect(page.locator("#think")).not_to_be_checked()
    page.click("#open-settings")
    page.fill("[name=temperature]", "0")
    page.fill("[name=max_tokens]", "150")
    page.get_by_role("button", name="Save").click()
    page.check("#think")
    assert say(page, "Count to 12.")["temperature"] == 0
    expect(page.locator(".content")).to_contain_text("1, 2, 3")
    expect(page.locator(".reasoning")).not_to_be_empty()
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    page.select_option("#model", "plain")
    expect(page.locator("#think")).to_be_hidden()
    page.click("#open-settings")
    page.fill("#system", "Be brief.")
    page.get_by_role("button", name="Save").click()
    with page.expect_request(CHAT) as request:
        page.get_by_role("button", name="Retry").click()
    assert contents(request.value.post_data_json) == ["Be brief.", "Count to 12."]
    expect(page.locator(".speed")).to_contain_text("plain")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("Count to 5.")
    with page.expect_request(CHAT) as request:
        page.get_by_role("button", name="Save and send").click()
    assert contents(request.value.post_data_json) == ["Be brief.", "Count to 5."]
    expect(page.locator(".speed")).to_contain_text("tokens/s")


def check_saving(page: Page) -> None:
    page.fill("#prompt", "unsent")
    page.reload()
    expect(page.locator(".user")).to_have_text(["Count to 5."])
    expect(page.locator("#prompt")).to_have_value("unsent")
    expect(page.locator("#model")).to_have_value("plain")
    page.click("#clear")
    expect(page.locator("article")).to_have_count(0)
    page.select_option("#model", index=1 - page.evaluate("document.getElementById('model').selectedIndex"))
    if page.locator("#menu").is_visible():
        page.click("#menu")
    page.get_by_role("button", name="Count to 5.").click()
    expect(page.locator(".user")).to_have_text(["Count to 5."])
    expect(page.locator("#model")).to_have_value("plain")


def check_failures(page: Page) -> None:
    say(page, "7" * 5000)
    expect(page.locator("#error")).to_contain_text("shorten the prompt")
    expect(page.locator("#error")).to_be_in_viewport()
    expect(page.locator("#prompt")).to_have_value("7" * 5000)

    held: list[Route] = []
    page.route(CHAT, lambda route: held.append(route), times=1)
    page.fill("#prompt", "stopped")
    with page.expect_request(CHAT):
        page.dblclick("#send")
    expect(page.locator(".user")).to_have_text(["Count to 5.", "stopped"])
    page.fill("#prompt", "draft")
    page.dblclick("#stop")
    expect(page.locator("#prompt")).to_have_value("stopped\n\ndraft")
    expect(page.locator(".user")).to_have_text(["Count to 5."])
    for route in held:
        route.abort()


def check_markdown(page: Page) -> None:
    supply(page, {"reasoning_content": MARKUP, "content": MARKUP})
    sent = contents(say(page, MARKUP))
    assert len(sent) == 4 and sent[1::2] == ["Count to 5.", MARKUP], sent
    expect(page.locator(".content p").last).to_have_text(MARKUP)
    for place in (".user", ".reasoning"):
        expect(page.locator(place).last).to_have_text(MARKUP)
    supply(page, {"content": MARKDOWN})
    say(page, "Show me.")
    expect(page.locator(".content h1, .content strong, .content td")).to_have_text(["Title", "Strong", "1", "2"])
    page.get_by_role("button", name="Copy code").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    expect(page.locator("main img, main b, main script")).to_have_count(0)
    assert page.title() == "PowerInfer"
    assert_fits(page)


def hand_over(page: Page, kind: str, file: bytes, media: str = "image/png") -> None:
    """Pastes or drops a file."""
    script = """(box, [kind, bytes, type]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "file", { type }));
        const settings = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
        box.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, settings));
    }"""
    page.locator("#prompt").evaluate(script, [kind, list(file), media])


def check_images(page: Page) -> None:
    """The server's models do not see, so the page is told that they do, and that one of them embeds."""

    def seeing(route: Route) -> None:
        route.fulfill(json=route.fetch().json() | {"modalities": {"vision": True}})

    def with_embedder(route: Route) -> None:
        route.fulfill(json={"data": [{"id": "vectors", "task": "embed"}, *route.fetch().json()["data"]]})

    files = [page.screenshot(clip={"x": 0, "y": 0, "width": width, "height": 30}) for width in (40, 50, 60)]
    urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    expect(page.locator("#attach")).to_be_hidden()
    hand_over(page, "drop", files[0])
    expect(page.locator("#error")).to_contain_text("reads no images")
    page.route("**/props?*", seeing)
    page.route("**/v1/models", with_embedder)
    page.click("#clear")
    page.reload()
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files({"name": "first.png", "mimeType": "image/png", "buffer": files[0]})
    expect(page.locator("#model option")).to_have_count(2)
    for count, kind in enumerate(["paste", "drop"], start=1):
        expect(page.locator("#attached img")).to_have_count(count)
        hand_over(page, kind, files[count])
    expect(page.locator("#attached img")).to_have_count(3)
    hand_over(page, "drop", b"<svg/>", "image/svg+xml")
    expect(page.locator("#error")).to_contain_text("is not a PNG")
    assert_fits(page)

    # The server refuses them, so they go back beside the box.
    assert say(page, "")["messages"][-1]["content"] == [*parts, {"type": "text", "text": ""}]
    expect(page.locator("#error")).to_contain_text("--mmproj")
    page.reload()
    page.get_by_role("button", name="Remove image").nth(1).click()
    supply(page, {"content": "Two."})
    assert say(page, "How many?")["messages"][-1]["content"][:-1] == parts[::2]
    page.reload()
    expect(page.locator("#attached img")).to_have_count(0)
    expect(page.locator(".question img").last).to_have_js_property("naturalWidth", 60)
    page.get_by_role("button", name="Edit").click()
    page.get_by_role("button", name="Remove image").first.click()
    supply(page, {"content": "One."})
    with page.expect_request(CHAT) as request:
        page.get_by_role("button", name="Save and send").click()
    sent: Any = request.value.post_data_json
    assert sent["messages"][-1]["content"][:-1] == parts[2:]
    expect(page.locator(".content")).to_have_text("One.")

    if page.locator("#menu").is_visible():
        page.click("#menu")
    page.once("dialog", lambda dialog: dialog.accept())
    page.locator("[aria-current]").get_by_role("button", name="Delete chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert page.evaluate(STORED_IMAGES) == 0


def check_stopped_server(page: Page, server: Server) -> None:
    server.process.kill()
    server.process.wait()
    say(page, "Anyone?")
    expect(page.locator("#error")).to_contain_text("still running")
    expect(page.locator("#error")).to_be_in_viewport()
    expect(page.locator("#prompt")).to_have_value("Anyone?")


def check_plan(page: Page) -> None:
    page.goto(Path("plan.html").resolve().as_uri())
    expect(page.locator("dl")).to_contain_text("would help")
    expect(page.get_by_text("The driver, and what it rounds up")).to_be_visible()
    sizes = "[...document.querySelectorAll('td, dd, span')].map((e) => parseFloat(getComputedStyle(e).fontSize))"
    assert min(page.evaluate(sizes)) >= 12 and page.evaluate("visualViewport.scale") == 1
    assert_fits(page)


def check(page: Page, server: Server) -> None:
    problems: list[str] = []
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda sent: None if sent.url.startswith((server.url, "file:")) else problems.append(sent.url))
    page.goto(server.url)
    for part in (check_key, check_settings, check_saving, check_failures, check_markdown, check_images):
        part(page)
    check_stopped_server(page, server)
    check_plan(page)
    assert not problems, problems


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for size in SIZES:
        with serving("hybrid.pinfer", "plain.pinfer", "--thinking", "off", "--api-key", "secret") as server:
            check(browser.new_page(**size, permissions=["clipboard-read", "clipboard-write"]), server)
