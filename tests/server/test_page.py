"""The chat page in headless Chromium, against `axllm serve` with a scripted model."""

import base64
import io
import json
import random
import re
import time

import pillow_heif
import pytest
from PIL import ExifTags, Image
from selenium.webdriver import Keys

from tests.support.browser import Page, network_to, start_chromium
from tests.support.embedding_models import embedding_build
from tests.support.emulator.models import scripted_model
from tests.support.servers import serving
from tests.support.vision_builds import vision_build

MARKUP = """<script>document.title = "ran"</script> <img src=x onerror="document.title = 'ran'">
[link](javascript:document.title='ran') ![picture](http://127.0.0.1/x.png) &lt;"""
MARKDOWN = """## Ferries
Take the **early** one, *not* `boat_2`. 2*3*4 is __init__.

1. Buy a [ticket](http://127.0.0.1/a_(b))
   - one way
2. Board

| Pier | Time |
|---|---|
| North | 7:15 |

```python
if late and not ferry.has_left(pier="North", minutes_of_grace=5) and a < b:
    run("**fast**")
```"""
FORMULAS = [
    *("x**2 + y**2", "(a+b)**2 - (a-b)**2", "2*3*4", "a * b * c", "长*宽*高", "长**2 + 宽**2", "(a+b)*(c+d)*(e+f)"),
    *("COUNT(*), MAX(*)", "f(*args, **kwargs) + g(**more)", "(*p)*(*q)", "int *p, *q;", "y = a *b + c* d"),
    *("src/*/*.js", "**/*.py and **/*.js", "*.js, *.css", "rm *old*.txt", "__init__", "$a^* + b^*$", "*/5 * * * *"),
    *("12\n+ 30\n- 5\n* 2", "x\n>= 3", "> 0", ">>> print(x)", "$$\na\n- \\frac{b}{c}\n$$"),
]
WORDS = random.Random(0).choices(["red", "green", "blue", "old", "ferry", "river", "good", "morning"], k=700)
REPLIES = {
    "Greet": "Hello there.",
    "Markup": f"<think>{MARKUP}</think>{MARKUP}",
    "Format": MARKDOWN,
    "Ponder": "<think>Two and two.</think>Four.",
    "Ramble": " ".join(WORDS),
    "Muse": "<think>Two and two? Let me see.</think>Four! That is all.",
    "nihao": "你好，世界",
}


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as started:
        yield started


@pytest.fixture(scope="module")
def talker(checkpoint, tmp_path_factory):
    return scripted_model(checkpoint, tmp_path_factory.mktemp("page") / "talker", REPLIES, "64:2047:0,512,1984")


@pytest.fixture(scope="module")
def server(talker, checkpoint, drivers):
    looker = vision_build(checkpoint, talker.parent / "looker", "InternVL3")
    finder = embedding_build(checkpoint, talker.parent / "finder")  # which the page must not offer
    with serving(talker, talker.parent, looker, finder, "--no-speculate", env=drivers["card"].environment()) as started:
        started.chat(model="talker")  # starts the driver, whose report is checked whichever tests run
        yield started


def first_visit(browser, server):
    browser.get(f"http://127.0.0.1:{server.port}/health")
    browser.execute_script("localStorage.clear(); sessionStorage.clear()")
    browser.get_log("browser")
    browser.get(f"http://127.0.0.1:{server.port}/")
    return Page(browser)


@pytest.fixture(scope="module")
def network(server):
    with network_to(server) as started:
        yield started


@pytest.fixture
def page(browser, network):
    opened = first_visit(browser, network)
    opened.enter_key("key")
    opened.choose("talker")
    opened.record_requests()
    yield opened
    # Refused requests are logged too. Anything else is a script's error, or a breach of the page's policy.
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


def test_files_need_no_key_and_carry_the_policy(server):
    response, html = server.fetch(path="/", key="")
    assert (response.status, response.getheader("Content-Type")) == (200, "text/html; charset=utf-8")
    assert "default-src 'none'; script-src 'self';" in response.getheader("Content-Security-Policy")
    assert {server.fetch(path=f"/{path}", key="")[0].status for path in re.findall(r'(?:src|href)="(.*?)"', html)} == {
        200
    }
    for path in ("/static/missing.js", "/static/../page.py", "/static/..%2Fpage.py"):
        assert server.fetch(path=path)[0].status == 404


def test_the_key_is_asked_for_and_remembered(browser, server):
    page = first_visit(browser, server)
    page.enter_key("错")
    assert "did not accept" in page.wait(lambda: page.one("#key-problem").text)
    page.enter_key("key")  # typed over the rejected one
    page.choose("looker")
    browser.refresh()
    assert page.wait(lambda: page.texts("#model option")) == ["talker", "looker"]
    assert (page.one("#model").get_property("value"), page.one("#key").is_displayed()) == ("looker", False)


def test_typing_goes_to_the_message_after_the_key_even_in_a_tab_that_loaded_unseen(browser, server):
    page, first_tab = first_visit(browser, server), browser.current_window_handle
    tab = browser.execute_cdp_cmd("Target.createTarget", {"url": browser.current_url, "background": True})
    time.sleep(2)  # for it to ask for the key before it is first drawn
    browser.switch_to.window(tab["targetId"])
    try:
        page.enter_key("key")
        browser.execute_cdp_cmd("Input.insertText", {"text": "Greet"})
        assert page.draft() == "Greet"
    finally:
        browser.close()
        browser.switch_to.window(first_tab)


def test_a_chat_has_speeds_and_folded_reasoning_and_survives_a_reload(page):
    assert page.ask("Ponder") == "Four."
    assert page.texts(".reasoning") == [""]
    page.one("summary").click()
    assert page.texts(".reasoning") == ["Two and two."]
    assert page.ask("Greet") == "Hello there."
    assert [message["content"] for message in page.last_request()["messages"]] == ["Ponder", "Four.", "Greet"]
    facts = page.texts(".facts span")[-1]
    assert re.fullmatch(r"talker · [\d.]+ tokens/s · \d+ tokens · first after [\d.]+ s", facts)

    page.browser.refresh()
    page.record_requests()
    assert page.texts(".answer") == ["Four.", "Hello there."]
    page.one("#new-chat").click()
    page.ask("Greet")
    assert (page.texts(".question"), len(page.last_request()["messages"])) == (["Greet"], 1)


def test_markup_stays_text(page):
    question = "Markup <b>please</b>"
    assert page.ask(question) == MARKUP
    page.one("summary").click()
    assert (page.texts(".reasoning"), page.texts(".question")) == ([MARKUP], [question])
    assert (page.all("#turns :is(script, img, a, b)"), page.browser.title) == ([], "axllm")


def test_markdown_fits_a_phone_and_code_can_be_copied(page):
    page.ask("Format")
    expected = {"h3": ["Ferries"], "strong": ["early"], "em": ["not"], "p code": ["boat_2"], "ol ul li": ["one way"]}
    expected |= {"th": ["Pier", "Time"], "td": ["North", "7:15"], "a[href$='/a_(b)']": ["ticket"]}
    assert {selector: page.texts(f".answer {selector}") for selector in expected} == expected
    assert page.one(".answer p").text.endswith("2*3*4 is __init__.")
    page.one(".code .copy").click()
    page.one("#message").send_keys(Keys.CONTROL, "v")
    assert page.draft() == MARKDOWN.partition("```python\n")[2].removesuffix("\n```")

    page.resize(320, 568)
    for part in ("html", "header", "main", "footer"):
        assert page.one(part).get_property("scrollWidth") <= 320, part
    page.resize(1280, 800)


def test_any_text_renders_and_loses_no_letter(page):
    """A reply is drawn at every length while it grows, so half-written Markdown is the usual case."""
    pieces = [
        "\n",
        "\n",
        " ",
        "  ",
        "*",
        "**",
        "`",
        "```",
        "- ",
        "> ",
        "# ",
        "|",
        "|-|",
        "\\",
        "[",
        "](",
        ")",
        "x",
        "x",
    ]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(40))) for _ in range(2000)] + ["> " * 5000 + "xx"]
    for text, shown in zip(texts, formatted(page, texts), strict=True):
        assert shown.count("x") == text.count("x"), (text, shown)


def formatted(page, texts):
    script = """
        const [texts, done] = arguments;
        import("./static/markdown.js")
            .then(({ markdown }) => texts.map((text) => markdown(text).map((block) => block.textContent).join("")))
            .then(done, (error) => done([String(error)]));
    """
    return page.browser.execute_async_script(script, texts)


def test_formatting_changes_no_formula_or_path(page):
    expected = {formula: formula for formula in FORMULAS}
    expected |= {f"So **this**: {line}, *yes*.": f"So this: {line}, yes." for line in FORMULAS[:12]}
    expected |= {"**x**2 + y**2**": "x**2 + y**2", "**注意：**长*宽*高": "注意：长*宽*高", "***Both*** **a**": "Both a"}
    expected["| Name | Sign |\n|-|-|\n| size | |x| |"] = "NameSign| size | |x| |"
    assert dict(zip(expected, formatted(page, list(expected)), strict=True)) == expected


def test_stop_keeps_what_has_come_and_frees_the_server(page, server):
    cancelled = 'requests_total{finish_reason="cancelled"}'
    before = server.metric(cancelled)
    page.send("Ramble")
    page.wait(lambda: any(page.texts(".answer")))
    page.press("#stop")
    page.wait_for_turns(1)
    page.wait(lambda: server.metric(cancelled) == before + 1)
    assert page.one(".facts").text.startswith("Stopped")
    assert REPLIES["Ramble"].startswith(page.one(".answer").text)
    assert page.ask("Greet") == "Hello there."


def test_enter_sends_neither_with_shift_nor_for_an_input_method(page):
    page.one("#message").send_keys("nihao", Keys.SHIFT, Keys.ENTER)
    command = page.browser.execute_cdp_cmd
    command("Input.imeSetComposition", {"text": "ni", "selectionStart": 2, "selectionEnd": 2})
    command("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    command("Input.insertText", {"text": "你"})
    assert (page.draft(), page.all(".turn")) == ("nihao\n你", [])
    assert page.ask("") == "你好，世界"


@pytest.mark.parametrize("name", ["photo.jpg", "photo.heic"])
def test_a_photo_is_sent_upright_and_reduced(page, tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # a phone held upright
    photo = Image.new("RGB", (1600, 40), "teal")
    (pillow_heif.from_pillow(photo) if "heic" in name else photo).save(tmp_path / name, exif=exif.tobytes())
    (tmp_path / "notes.png").write_text("not a picture")
    assert not page.one("#attach").is_displayed()
    page.choose("looker")
    assert page.one("#attach").is_displayed()
    page.one("#files").send_keys(str(tmp_path / "notes.png"))
    assert page.problem().startswith("notes.png: Cannot use the picture. It is not a JPEG")
    page.one("#files").send_keys(str(tmp_path / name))
    page.limit_replies()
    page.ask("What is this?")
    picture, text = page.last_request()["messages"][0]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
    assert (sent.size, dict(sent.getexif()), text["text"]) == ((32, 1280), {}, "What is this?")

    page.choose("talker")
    page.send("Greet")
    cure = "Start a new chat, or choose looker."
    assert page.problem() == f"talker does not take pictures, and this chat has one. {cure}"


def test_what_is_too_long_is_given_back_with_the_true_cause(page):
    def refusal(text):
        page.paste(text)
        page.send("")
        problem = page.problem()
        assert page.draft() == text
        page.one("#message").clear()
        return problem

    cause = r"The prompt's 20,\d+ characters do not fit in the context, which holds 2047 tokens\."
    assert re.fullmatch(rf"This message is too long\. {cause} Shorten it\.", refusal("word " * 4000))
    assert page.all(".turn") == []

    store_as_released(page, question="Ramble", answer="z" * 2100)
    assert re.fullmatch(r"This chat is full\. The prompt has \d+ [^.]*\. Choose New chat[^.]*\.", refusal("Hi"))


def test_megabytes_of_text_are_not_blamed_on_pictures(page):
    page.browser.execute_script("""
        message.hidden = true;  // laying it out would take seconds
        message.value = "word ".repeat(450_000);
        composer.requestSubmit();
    """)
    cause = "The request's text is larger than the limit of 2 MiB."
    assert page.problem() == f"This message is too long. {cause} Shorten it."
    assert page.browser.execute_script("return message.value.length") == 2_250_000


def store_as_released(page, **turn):
    """A chat of one turn, as the page of f6008c1 stored it."""
    turn = {"pictures": [], "model": "talker", "reasoning": "", "ending": "stop", "speed": ["1 token"]} | turn
    script = "sessionStorage.clear(); sessionStorage.setItem('axllm.turns', arguments[0])"
    page.browser.execute_script(script, json.dumps([turn]))
    page.reload()


def pictures_in(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((img) => [img.naturalWidth, img.src.length])"
    return page.browser.execute_script(script, f"{selector} img")


def test_a_chat_that_the_released_page_stored_opens(page):
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    store_as_released(page, question="Who?", pictures=[url], answer="Nobody.")
    for _ in range(2):  # the second time, as this page stores it
        assert (page.texts(".question"), page.texts(".answer")) == (["Who?"], ["Nobody."])
        assert pictures_in(page, ".question") == [[8, len(url)]]
        page.paste("More")
        page.reload()


def test_more_photos_than_session_storage_holds_survive_a_reload(page, tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(9)]
    for number, path in enumerate(paths):
        size = (800 + number, 800)
        Image.frombytes("L", size, random.Random(number).randbytes(size[0] * size[1])).save(path, quality=90)
    page.choose("looker")
    page.one("#files").send_keys("\n".join(map(str, paths)))
    page.wait(lambda: [width for width, _ in pictures_in(page, "#attachments")] == list(range(800, 809)))
    photos = pictures_in(page, "#attachments")
    assert sum(length for _, length in photos) > 5 << 20
    page.reload()
    assert pictures_in(page, "#attachments") == photos
    page.limit_replies()
    page.ask("What are these?")
    page.reload()
    assert (pictures_in(page, ".question"), page.one("#problem").text) == (photos, "")


def test_a_reload_keeps_the_question_the_partial_reply_and_the_draft(page, network):
    network.stall_after = b'"role"'
    page.send("Muse")
    page.wait(lambda: network.stall_after is None)
    page.reload()
    assert (page.draft(), page.all(".turn")) == ("Muse", [])

    network.stall_after = b"!"
    page.send("")
    page.wait(lambda: "!" in "".join(page.texts(".answer")))
    (partial,) = page.texts(".answer")
    page.paste("And then")
    page.reload()
    assert (page.texts(".question"), page.texts(".answer"), page.draft()) == (["Muse"], [partial], "And then")
    assert page.one(".facts").text.startswith("Not finished")


def test_a_connection_that_drops_while_the_model_reasons_loses_nothing(page, network):
    network.stall_after = b"?"
    page.send("Muse")
    page.wait(lambda: page.texts("summary") == ["Thinking…"] and page.one("summary").is_displayed())
    page.one("summary").click()
    page.wait(lambda: "?" in page.one(".reasoning").text)
    network.drop()
    assert "connection to the server was lost" in page.problem()
    assert page.one(".reasoning").text.startswith("Two and two?")
    assert (page.texts("summary"), page.texts(".facts span")) == (["Reasoning"], ["Not finished · talker"])
    assert page.ask("Greet") == "Hello there."


def test_a_double_tap_sends_once_and_new_chat_can_be_undone(page):
    page.paste("Greet")
    page.double_tap("#send")
    page.wait_for_turns(1)
    assert (page.texts(".answer"), page.draft()) == (["Hello there."], "")

    page.double_tap("#new-chat")
    page.reload()
    assert page.all(".turn") == []
    page.press("#undo")
    page.ask("Ponder")
    assert [message["content"] for message in page.last_request()["messages"]] == ["Greet", "Hello there.", "Ponder"]


def test_models_can_be_told_apart_on_a_phone(page):
    names = ["AXERA-TECH/Qwen2.5-1.5B-GPTQ-Int4", "AXERA-TECH/Qwen2.5-1.5B-GPTQ-Int8", "a/tiny", "b/tiny"]
    script = """
        const [models, done] = arguments;
        import("./static/models.js").then(({ offer }) => done(offer(models)));
    """
    page.browser.execute_async_script(script, [{"id": name} for name in names])
    assert page.texts("#model option") == ["Qwen2.5-1.5B-GPTQ-Int4", "Qwen2.5-1.5B-GPTQ-Int8", "a/tiny", "b/tiny"]
    whole = page.one("#model").rect["width"]
    page.resize(320, 568)
    assert page.one("#model").rect["width"] >= whole
    page.resize(1280, 800)


def test_a_server_that_comes_back_with_other_models_or_goes_away(page, network, server, talker, drivers, tmp_path):
    (tmp_path / "other").symlink_to(talker)
    with serving(tmp_path / "other", tmp_path, "--no-speculate", env=drivers["card"].environment()) as other:
        network.server_port = other.port
        try:
            network.drop()
            page.send("Ramble")
            assert page.problem() == "The server no longer has talker. Send again to ask other."
            page.send("")
            page.wait(lambda: any(page.texts(".answer")))
            other.process.terminate()
            other.process.wait(60)
            page.wait(page.one("#send").is_displayed)
            assert REPLIES["Ramble"].startswith(page.one(".answer").text)
            assert "other" in page.one(".facts").text
            page.send("Greet")
            page.wait(lambda: "cannot be reached" in page.problem())
            assert page.draft() == "Greet"
        finally:
            network.server_port = server.port
