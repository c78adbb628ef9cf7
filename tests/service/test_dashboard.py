import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import replaybank as rb
from checks import numbered
from replaybank_server.core.stats.returns import Returns

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("the page's tests need `chromium` on the PATH")
    with sync_playwright() as playwright:
        environment = os.environ | {"no_proxy": "*"}
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET, env=environment)


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script throws, the policy blocks something, or another origin is asked."""
    faults = []

    def open_page(url, name="", **options):
        page = browser.new_context(**options).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(f"{url}/#{name}")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults


def look(http, buffer, path=""):
    return http.get(f"/dashboard/buffers/{buffer.name}{path}").raise_for_status().json()


def episode(*rewards):
    last = np.arange(len(rewards)) == len(rewards) - 1
    return {"reward": np.float32(rewards), "terminated": last, "truncated": np.zeros_like(last)}


def value(page, field):
    return page.locator("#fields tr").filter(has=page.get_by_text(field, exact=True)).locator("td").last


@pytest.mark.parametrize("kind", ["circular", "prioritized", "queue"])
def test_ages_are_those_of_the_rows_drawn_when_they_were_drawn(circular, http, kind):
    buffer = circular(30, kind=kind)
    buffer.append(numbered(20))
    drawn = buffer.sample(9)["n"]
    buffer.append(numbered(20, 27))
    ages = look(http, buffer)["ages"]
    assert ages["counts"] == np.bincount(19 - drawn, minlength=len(ages["counts"])).tolist()
    buffer.clear()
    assert look(http, buffer)["ages"] is None


def test_priorities_are_estimated_from_a_bounded_fair_choice(prioritized, http):
    buffer = prioritized(2**16)
    buffer.append(numbered(1000), priorities=np.full(1000, 1e9))  # Evicted by the next.
    buffer.append(numbered(2**16), priorities=np.tile([0, 0.01, 100, 100], 2**14))
    histogram = look(http, buffer)["priorities"]
    assert histogram["logarithmic"] and histogram["edges"][::32] == pytest.approx([0.01, 100])
    counts, p = np.array([histogram["zeros"], *histogram["counts"][::31]]), np.array([0.25, 0.25, 0.5])
    assert counts.sum() == 2048
    assert np.all(np.abs(counts - 2048 * p) <= 5 * np.sqrt(2048 * p * (1 - p)))  # Five binomial deviations.


@pytest.mark.parametrize("priorities", [[0, 0], [3, 3], [0, 5e-324], [5e-324, 1e60], [1, np.nextafter(1, 2)]])
def test_awkward_priorities(prioritized, http, priorities):
    buffer = prioritized()
    buffer.append(numbered(2), priorities=np.float64(priorities))
    assert sum(look(http, buffer)["priorities"]["counts"]) == 2


def test_looking_changes_nothing(prioritized, http):
    watched, alone = prioritized(5000, seed=1), prioritized(5000, seed=1)
    for buffer in (watched, alone):
        buffer.append(numbered(5000))
    look(http, watched), look(http, watched, "/row?id=0"), http.get("/metrics")
    assert watched.sample(64)["n"].tolist() == alone.sample(64)["n"].tolist()
    assert watched.info()["counters"] == alone.info()["counters"]


def test_returns_keep_every_episode_in_bounded_memory():
    returns = Returns(0)
    for second in range(10_000):
        returns.add(second, 3, [second - 1, second + 1, np.nan])
    spans = returns.describe(10_000)
    assert 128 <= len(spans) <= 256 and sum(span["episodes"] for span in spans) == 30_000
    assert spans[1] == {"ago": 10_000 - 127, "episodes": 192, "mean": pytest.approx(95.5), "min": 63, "max": 128}


def test_bad_requests_are_refused(circular, http):
    empty, large = circular().name, circular()
    large.append({"x": np.zeros((1, 2**21), np.float32)})
    for path, status in {
        "/static/..%2Fapp.py": 404,
        "/static/missing.js": 404,
        "/dashboard/buffers/missing": 404,
        f"/dashboard/buffers/{empty}/row?id=0": 404,
        f"/dashboard/buffers/{empty}/row?id=x": 400,
        f"/dashboard/buffers/{large.name}/row?id=0": 400,
    }.items():
        assert http.get(path).status_code == status, path


def test_the_page_follows_a_buffer_from_before_its_creation(visit, client):
    page = visit(client.url)
    expect(page.locator("#welcome")).to_be_visible()
    buffer = client.create("run", capacity=16, kind="prioritized", min_size=1, sequences=rb.Sequences(2))
    with ThreadPoolExecutor() as pool:
        sample = pool.submit(buffer.sample, 6, timeout=30)
        expect(page.locator("#waiting")).to_contain_text(re.compile("1 caller waiting to sample.*0 of 1 windows"))
        buffer.append(episode(1, 2, 3, 1.5), stream="actor")
        sample.result()
    expect(page.get_by_label("Fill")).to_contain_text("25%4 of 16 rows")
    expect(page.get_by_label("Replay ratio")).to_contain_text("3 overall")  # 6 windows of 2 steps, over 4 steps.
    expect(page.get_by_text("1 episode, latest 7.5")).to_be_visible()
    for drawn in ("#priorities rect", "#ages rect", "#returns circle", "#traffic circle"):
        expect(page.locator(drawn).first).to_be_attached()
    client.delete("run")
    expect(page.locator("#welcome")).to_be_visible()


def test_the_viewer_steps_through_a_stream_or_the_ring(visit, client, circular):
    circular(), (buffer := circular(5))
    for n in range(7):
        buffer.append({"n": [100 + n]}, stream=f"actor{n % 2}")
    page = visit(client.url, buffer.name)
    expect(value(page, "n")).to_have_text("106")
    for button, n in [("Back", 104), ("Oldest", 102), ("Play", 106), ("Stay in the stream", 106), ("Back", 105)]:
        page.get_by_text(button, exact=True).click()
        expect(value(page, "n")).to_have_text(str(n))
    page.locator("#position").fill("1")
    expect(value(page, "n")).to_have_text("103")


def test_a_move_by_hand_stops_the_player(visit, client, circular):
    (buffer := circular(5000)).append(numbered(0, 5000))
    page = visit(client.url, buffer.name)
    expect(value(page, "n")).to_have_text("4999")
    page.get_by_text("Oldest", exact=True).click()
    page.get_by_text("Play", exact=True).click()
    expect(value(page, "n")).to_have_text(re.compile(r"^[1-9]\d{0,2}$"))
    page.get_by_text("Oldest", exact=True).click()
    expect(page.locator("#play")).to_have_text("Play")
    expect(value(page, "n")).to_have_text("0")


def test_the_viewer_goes_on_when_a_stream_grows(visit, client, circular):
    buffer = circular()
    buffer.append({"n": [1]}, stream="actor")
    page = visit(client.url)
    expect(value(page, "n")).to_have_text("1")
    buffer.append({"n": [2]}, stream="actor")
    page.get_by_text("Forward").click()
    expect(value(page, "n")).to_have_text("2")


def test_frames_are_shown_pixel_for_pixel(visit, client, circular):
    rng, buffer = np.random.default_rng(0), circular()
    rgb, grey = rng.integers(256, size=(20, 30, 3), dtype=np.uint8), rng.integers(256, size=(4, 20, 30), dtype=np.uint8)
    fields = {"rgb": rgb, "rgb_first": rgb.transpose(2, 0, 1), "stack": grey, "stack_last": grey.transpose(1, 2, 0)}
    buffer.append({name: frames[None] for name, frames in fields.items()})
    canvases = visit(client.url).locator("canvas")
    expect(canvases).to_have_count(10)
    pixels = canvases.evaluate_all("all => all.map(one => [...one.getContext('2d').getImageData(0, 0, 30, 20).data])")
    stack = list(grey[..., None].repeat(3, axis=-1))
    np.testing.assert_array_equal(np.reshape(pixels, (10, 20, 30, 4))[..., :3], [rgb, rgb, *stack, *stack])


def test_every_kind_of_value_is_shown_as_text(visit, client, circular):
    markup = '<img src=x onerror="document.title=1"><b>bold</b>'
    cases = {
        markup: ([f"</td>{markup}"], f"</td>{markup}"),
        "__proto__": (np.int64([2**63 - 1]), "9223372036854775807"),
        "half": (np.float16([[-1.5, np.inf, np.nan]]), "[-1.5, Infinity, NaN]"),
        "flag": ([True], "true"),
        "blob": ([b"\x00\xff"], "00 ff"),
        "tokens": ([np.int32([5, -6])], "[5, -6]"),
    }
    declared = {markup: rb.Field(dtype=str), "blob": rb.Field(dtype=bytes), "tokens": rb.Field((None,), "int32")}
    plain = {"__proto__": rb.Field((), "int64"), "half": rb.Field((3,), "float16"), "flag": rb.Field((), "bool")}
    circular(schema=declared | plain).append({name: rows for name, (rows, _) in cases.items()})
    page = visit(client.url)
    for name, (_, text) in cases.items():
        expect(value(page, name)).to_have_text(text)
    assert page.locator("#viewer :is(img, b)").count() == 0
    assert "TrustedHTML" in page.evaluate(
        "() => { try { document.body.innerHTML = 'x' } catch (e) { return e.message } }"
    )


def test_a_hidden_tab_asks_for_nothing(visit, client):
    page = visit(client.url)
    expect(page.locator("#status")).to_have_text("Live")
    count_requests = """hidden => {
        let requests = 0;
        const original = fetch;
        window.fetch = (...given) => (requests++, original(...given));
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
        return requests;
    }"""
    assert [page.evaluate(count_requests, hidden) for hidden in (True, False)] == [0, 1]


def test_behind_the_token_through_a_restart_that_finds_damage(visit, serve, browser):
    server = serve(env={"REPLAYBANK_TOKEN": "secret"})
    client = rb.connect(server.url, token="secret")
    for name in ("kept", "lost"):
        client.create(name, capacity=10).append({"n": [27]})
    stranger = browser.new_context(http_credentials={"username": "", "password": "wrong"})
    for path in ("/", "/static/main.js", "/dashboard/buffers", "/dashboard/buffers/kept/row?id=0", "/metrics"):
        assert stranger.request.get(server.url + path).status == 401
    page = visit(server.url, http_credentials={"username": "anyone", "password": "secret"})
    expect(value(page, "n")).to_have_text("27")
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    for path in server.data_dir.glob("buffers/lost*/*"):
        path.write_bytes(b"damage" * 200)
    server.start()
    expect(page.locator("#unreadable")).to_contain_text("buffer 'lost' is not served")
    expect(page.locator("#status")).to_have_text("Live")
