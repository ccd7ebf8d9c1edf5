"""The explorer's jobs in headless Chromium, on a drug model and on a plant model.

Set EXPLORER_SCREENSHOTS to a directory to keep a screenshot of each test's last state.
"""

import os
import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from servers import TANK_GAIN, start_server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium")
TIMEOUT_MS = 120_000
TABLET = {"viewport": {"width": 820, "height": 1180}, "has_touch": True, "is_mobile": True}
pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"), pytest.mark.xdist_group("server")]


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser, request):
    """Opens a server's explorer. The test fails on a script error, a dialog, or a request to any other server."""
    pages, faults = [], []

    def open_explorer(server, **options):
        # The plant's log spans a clock change in this zone.
        page = browser.new_page(
            **{"viewport": {"width": 1360, "height": 860}, "timezone_id": "Europe/London"} | options
        )
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        page.goto(server.url)
        pages.append(page)
        return page

    yield open_explorer
    for page in pages:
        if directory := os.environ.get("EXPLORER_SCREENSHOTS"):
            page.screenshot(path=Path(directory) / f"{request.node.name.partition('@')[0]}.png")
        page.close()
    assert not faults


def wait_for_result(page):
    page.wait_for_selector("#result[aria-busy=false]")


def fill_fields(scope, values):
    for label, value in values.items():
        scope.get_by_label(label, exact=True).last.fill(str(value))


def download_table(page):
    wait_for_result(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    return pl.read_csv(download.value.path())


def read_comparison(page, row_index):
    wait_for_result(page)
    cells = page.locator("#comparison tbody tr").nth(row_index).locator("td").all_inner_texts()
    return [float(cell.split()[0].rstrip("%")) for cell in cells]


def find_best_plan(page):
    page.get_by_role("button", name="Find the best plan").click()
    expect(page.locator("#planner-message")).not_to_have_text("Searching…")
    assert "Added" in page.locator("#planner-message").inner_text()
    return page.locator(".plan").last


def test_drug_regimens_are_edited_compared_and_downloaded(drug_server, open_page):
    page = open_page(drug_server)
    page.get_by_role("combobox", name="Show").select_option("62")
    wait_for_result(page)
    fill_fields(page, {"Size": 100, "Start (h)": 1, "Every (h)": 12, "Doses": 6, "Look ahead (h)": 72})
    page.get_by_role("button", name="Add plan").click()
    fill_fields(page, {"Size slider": 200})
    expect(page.get_by_label("Size", exact=True).last).to_have_value("200")
    regimen = pl.DataFrame({"time": [1], "amount": 100, "interval": 12, "count": 6})
    plans = {"No new doses": None, "Plan 1": regimen, "Plan 2": regimen.with_columns(amount=200)}
    expected = drug_server.model.whatif(**drug_server.select_tables("62"), plans=plans, horizon=72, step=0.5)
    assert download_table(page)["point"].to_list() == pytest.approx(expected["point"].to_list())
    # The table shows three significant digits.
    assert read_comparison(page, 0) == pytest.approx(expected.filter(time=83)["point"].to_list(), rel=5e-3)
    expect(page.locator("#statuses")).to_contain_text(re.compile("Plan 2, .* beyond those that the model learned"))
    expect(page.locator("#notice")).to_contain_text("research tool")
    assert page.locator(".curve.caution").count() and page.locator(".band").count() >= 3


def test_drug_plan_for_new_subject_meets_target(drug_server, open_page):
    page = open_page(drug_server)
    page.get_by_role("combobox", name="Show").select_option(label="New subject…")
    expect(page.locator("#statuses")).to_contain_text("no reading yet")
    fill_fields(page, {"WT": 85})
    page.locator("#past-doses").get_by_role("button", name="Add dose").click()
    fill_fields(page.locator("#past-doses"), {"Size": 200})
    for time, value in ((2, 6.1), (11, 2.4)):
        page.get_by_role("button", name="Add reading").click()
        fill_fields(page.locator("#readings"), {"Time (h)": time, "Value": value})
    page.get_by_label("Measure").select_option("min")
    fill_fields(
        page, {"At least": 2, "At most": 4, "From (h)": 36, "Intervals to try (h)": "8, 12", "Tablet sizes": 25}
    )
    best = find_best_plan(page)
    expected = drug_server.model.plan(
        pl.DataFrame({"id": "new", "time": [2, 11], "DV": [6.1, 2.4]}),
        pl.DataFrame({"id": ["new"], "time": 0, "amount": 200}),
        pl.DataFrame({"id": ["new"], "WT": 85}),
        target="min(DV,36,60)=2..4",
        dose="dose=0..",
        interval=[8, 12],
        tablet=25,
    )
    shown = [float(best.get_by_label(label, exact=True).input_value()) for label in ("Size", "Every (h)", "Doses")]
    assert shown == [expected["amount"][0], expected["time"].diff()[1], len(expected)]
    wait_for_result(page)
    expect(page.locator("#comparison tr").last).to_contain_text("%")
    assert read_comparison(page, 2)[::2] == pytest.approx([0, 100 * expected["probability"][0]], abs=5)
    assert page.locator(".chart .target").count() == 1 and page.locator(".chart .reading").count() == 2


def test_drug_population_attainment(drug_server, open_page):
    page = open_page(drug_server)
    wait_for_result(page)
    page.get_by_label("Population").check()
    expect(page.locator("#empty")).to_contain_text("Give a target")
    fill_fields(page, {"Size": 150, "Start (h)": 0, "Every (h)": 12, "Doses": 5})
    page.get_by_label("Measure").select_option("max")
    fill_fields(page, {"At least": 5, "At most": 8})
    plans = {"No new doses": None, "Plan 1": pl.DataFrame({"time": [0], "amount": 150, "interval": 12, "count": 5})}
    expected = drug_server.model.attainment(
        **drug_server.tables, subjects=1000, plans=plans, target="max(DV,0,60)=5..8"
    )
    assert download_table(page)["probability"].to_list() == pytest.approx(expected["probability"].to_list())
    expect(page.locator("#probabilities tr").last).to_contain_text(f"{expected['probability'][1]:.0%}")


def test_plant_is_explored_by_keyboard(plant_server, open_page):
    page = open_page(plant_server)
    wait_for_result(page)
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.type") == "range":
            break
    page.keyboard.press("End")
    opening = float(page.get_by_label("Size", exact=True).input_value())
    # After six time constants the level has settled, to within the fit's error.
    assert opening > 80 and read_comparison(page, 0)[1] == pytest.approx(TANK_GAIN * opening, rel=0.05)
    page.locator(".chart").focus()
    page.keyboard.press("End")
    expect(page.locator(".readout")).to_contain_text("After 30 min")


def test_plant_is_planned_on_tablet(plant_server, open_page):
    page = open_page(plant_server, **TABLET)
    page.get_by_role("combobox", name="Show").select_option("run2")
    fill_fields(page, {"At least": 28, "At most": 32, "Dose times (min)": "0, 3, 10"})
    best = find_best_plan(page)
    assert read_comparison(page, 0)[2] == pytest.approx(30, abs=2)
    expect(page.locator(".chart")).to_be_in_viewport()
    before = download_table(page).filter(plan="Best plan")["point"][-1]
    best.get_by_label("Size slider").last.tap(position={"x": 20, "y": 20})
    assert download_table(page).filter(plan="Best plan")["point"][-1] < before - 10
    assert page.evaluate("document.documentElement.scrollWidth") == TABLET["viewport"]["width"]


def test_plant_new_series_and_population(plant_server, open_page):
    page = open_page(plant_server)
    page.get_by_role("combobox", name="Show").select_option(label="New subject…")
    expect(page.locator("#empty")).to_contain_text("with its date")
    page.locator("#past-doses").get_by_role("button", name="Add dose").click()
    fill_fields(page.locator("#past-doses"), {"Time": "2026-03-29T00:00", "Size": 40})
    page.get_by_role("button", name="Add reading").click()
    fill_fields(page.locator("#readings"), {"Time": "2026-03-29T00:50", "Value": 20})
    wait_for_result(page)
    fill_fields(page.locator("#plans"), {"Size": 60})
    assert read_comparison(page, 0)[1] == pytest.approx(TANK_GAIN * 60, rel=0.05)
    page.locator(".chart").focus()
    page.keyboard.press("End")
    expect(page.locator(".readout")).to_contain_text("After 30 min")
    page.get_by_label("Population").check()
    page.get_by_label("Measure").select_option("mean")
    fill_fields(page, {"At least": 27, "At most": 33, "From (min)": 25})
    assert download_table(page)["probability"][1] > 0.9


def test_loading_and_error_states(drug_server, open_page):
    page, held_routes = open_page(drug_server), []
    wait_for_result(page)
    page.get_by_role("button", name="Find the best plan").click()
    expect(page.locator("#planner-message")).to_contain_text("Give a target first")
    fill_fields(page, {"Doses": 10**7})
    expect(page.get_by_role("alert")).to_contain_text("over the limit")
    expect(page.locator(".chart")).to_be_hidden()
    page.route("**/api/whatif", lambda route: held_routes.append(route), times=1)
    fill_fields(page, {"Doses": 2})
    expect(page.locator("#busy")).to_have_text("Calculating…")
    held_routes[0].abort()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".chart")).to_be_visible()


def test_token_is_requested_and_names_stay_text(drug_server, open_page):
    name, token = "<img src=x onerror=alert(1)>", "0123456789abcdef"
    events = drug_server.select_tables("61")["events"].with_columns(ID=pl.lit(name))
    with start_server(drug_server.model, {"events": events}, token) as server:
        page = open_page(server)
        page.get_by_label("token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#startup")).to_contain_text("wrong")
        page.get_by_label("token").fill(token)
        page.keyboard.press("Enter")
        wait_for_result(page)
        fill_fields(page, {"Plan name": name})
        expect(page.locator("#legend")).to_contain_text(name)
        expect(page.locator("#result-title")).to_contain_text(name)
        assert not page.locator("img").count()
