"""The review page in both browsers, from file://."""

import json
import re
import shutil

import numpy as np
import pytest
from browsers import BROWSER_NAMES, launch_browser
from helpers import make_image
from selenium.webdriver import ActionChains, Keys

import tpu_training
from tpu_training.formats.embeddings_writer import write_embeddings
from tpu_training.formats.items import Items, make_file_array
from tpu_training.gallery.names import is_placeholder
from tpu_training.reports.review import render_cluster_review

pytestmark = pytest.mark.slow
KNOWN_NAMES = ["Isha", "007", "Иван", *(f"seal {number}" for number in range(9))]
QUERY_INDIVIDUALS = [*range(8), *[12] * 4, *[13] * 4]
"""The last two are not in the gallery."""
ENTER = Keys.ENTER


def write_animals(directory, individuals, is_labelled, seed):
    centres, random = np.random.default_rng(0).normal(size=(14, 32)), np.random.default_rng(seed)
    ids = [f"{individual}-{seed}-{row}.jpg" for row, individual in enumerate(individuals)]
    for row, (id_, individual) in enumerate(zip(ids, individuals, strict=True)):
        make_image(individual, 100 * seed + row, (120, 40)).save(directory.parent / id_)
    columns = {"date": ["2024-05-01"] * len(ids), "site": ["North bay"] * len(ids)}
    columns["encounter"] = [f"{individual}-{row // 2}" for row, individual in enumerate(individuals)]
    items = Items(ids, [KNOWN_NAMES[each] if is_labelled else "" for each in individuals], columns=columns)
    items.files = make_file_array([str(directory.parent / id_) for id_ in ids], [None] * len(ids))
    vectors = centres[individuals] + 0.3 * random.normal(size=(len(ids), 32))
    return write_embeddings(directory, items, [vectors.astype(np.float32)])


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    gallery = write_animals(directory / "gallery", [*range(12)] * 5, True, 1)
    season = write_animals(directory / "season", QUERY_INDIVIDUALS, False, 2)
    larger = write_animals(directory / "larger", [*QUERY_INDIVIDUALS, 9], False, 2)
    tpu_training.identify(season, gallery, review=directory / "identify.html")
    tpu_training.identify(larger, gallery, review=directory / "larger.html")
    tpu_training.identify(season, gallery, review=directory / "encounters.html", group="encounter")
    clusters = np.array(QUERY_INDIVIDUALS)
    (directory / "cluster.html").write_text(render_cluster_review(season, clusters, np.ones(len(season))), "utf-8")
    return directory


@pytest.fixture(scope="module", params=BROWSER_NAMES)
def launched(request, tmp_path_factory):
    with launch_browser(request.param, tmp_path_factory.mktemp("downloads")) as browser:
        yield browser


@pytest.fixture
def browser(launched, pages, tmp_path):
    """On `page.html`, a copy of the identification page, with no decision stored. Firefox stores them by file."""
    shutil.copy(pages / "identify.html", tmp_path / "page.html")
    launched.open_page(tmp_path / "page.html")
    launched.evaluate("localStorage.clear()")
    launched.driver.refresh()
    yield launched
    first_tab, *other_tabs = launched.driver.window_handles
    for tab in other_tabs:
        launched.driver.switch_to.window(tab)
        launched.driver.close()
    launched.driver.switch_to.window(first_tab)


@pytest.fixture
def replace_page(browser, pages, tmp_path):
    def replace(name):
        shutil.copy(pages / f"{name}.html", tmp_path / "page.html")
        browser.driver.refresh()
        return read_data(tmp_path / "page.html")

    return replace


@pytest.fixture
def data(pages):
    return read_data(pages / "identify.html")


def read_data(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text())[1])


def get_ids(data, position):
    return [data["images"][row]["id"] for row in data["cases"][position]["photos"]]


def get_position(browser):
    return int(browser.get_text("#verdict").split()[1]) - 1


def go_to_case(browser, position):
    distance = position - get_position(browser)
    if distance:
        browser.press_keys(*[Keys.RIGHT if distance > 0 else Keys.LEFT] * abs(distance))


def load_file(browser, path):
    browser.evaluate("document.getElementById('file').hidden = false")
    browser.find_element("#file").send_keys(str(path))
    browser.wait_until(lambda: re.search("Loaded|not a download", browser.get_text("#messages")))


def test_two_tabs_keep_each_others_decisions(browser, data, tmp_path):
    first_tab = browser.driver.current_window_handle
    browser.open_tab(tmp_path / "page.html")
    browser.press_keys(Keys.RIGHT, "t", "Second", ENTER)
    browser.driver.switch_to.window(first_tab)
    browser.wait_until(lambda: browser.get_text("#progress") == "1 of 16 decided")
    browser.press_keys("t", "First", ENTER)
    assert get_position(browser) == 2
    assert browser.download_answers() == {get_ids(data, 0)[0]: "First", get_ids(data, 1)[0]: "Second"}


def test_decisions_survive_the_cluster_page_and_a_larger_season(browser, data, replace_page):
    browser.press_keys("t", "First", ENTER)
    replace_page("cluster")
    for selector in (".group button[id^=group-]:enabled",) * len(browser.get_texts(".group")):
        browser.click(selector)
    assert len(browser.download_answers()) == 16
    replace_page("larger")
    assert browser.download_answers() == {get_ids(data, 0)[0]: "First"}


def test_decisions_of_format_version_2_are_kept(browser, data):
    entry = json.dumps([[get_ids(data, 0)[0], "Isha"]])
    browser.driver.execute_script("localStorage.setItem(...arguments)", f"tpu-training-{data['key']}", entry)
    browser.driver.refresh()
    assert browser.download_answers() == {get_ids(data, 0)[0]: "Isha"}


def test_a_download_loads_again_and_conflicts_need_consent(browser, data, tmp_path):
    browser.press_keys("t", '=A, "B"', ENTER, "t", "Isha", ENTER, "n")
    expected = browser.download_rows()
    saved = browser.download_path.read_text(encoding="utf-8-sig").replace('","', '";"').splitlines()
    (tmp_path / "saved.csv").write_text("\r\n".join(["Season 1", saved[0].upper().replace(",", ";"), "", *saved[1:]]))
    browser.evaluate("localStorage.clear()")
    browser.driver.refresh()
    browser.press_keys("t", "Mine", ENTER)
    load_file(browser, tmp_path / "saved.csv")
    assert browser.get_text("#overwrite") == "Use the file's 1 answer"
    assert '"Mine"' in browser.evaluate("Object.values(localStorage).join()")
    browser.click("#overwrite")
    assert browser.download_rows() == expected


def test_going_back_keeps_a_correction_and_skip_withdraws_it(browser, data):
    browser.press_keys("t", "seal 8", ENTER, Keys.LEFT)
    assert browser.get_text("#accept") == "Keep seal 8 (Enter)"
    browser.press_keys(ENTER)
    assert browser.download_answers() == {get_ids(data, 0)[0]: "seal 8"}
    browser.press_keys(Keys.LEFT, "s")
    assert browser.download_answers() == {}
    browser.press_keys("u")
    assert browser.download_answers() == {get_ids(data, 0)[0]: "seal 8"}


def test_an_image_left_out_after_deciding_is_not_downloaded(browser, replace_page):
    data = replace_page("encounters")
    position = next(index for index, case in enumerate(data["cases"]) if len(case["photos"]) == 2)
    go_to_case(browser, position)
    browser.press_keys("n")
    go_to_case(browser, position)
    browser.click(f"#leave-{data['cases'][position]['photos'][1]}")
    assert list(browser.download_answers()) == get_ids(data, position)[:1]


def test_a_button_performs_its_labelled_action_once(browser, data):
    position = next(index for index, case in enumerate(data["cases"][:-2]) if case["suggestion"])
    go_to_case(browser, position)
    browser.press_keys("t", "leftover")
    assert browser.get_text("#accept") == f"Accept {data['cases'][position]['suggestion']} (Enter)"
    ActionChains(browser.driver).double_click(browser.find_element("#accept")).perform()
    browser.evaluate("document.getElementById('skip').focus()")
    browser.press_keys(ENTER)
    assert browser.get_text("#progress") == "2 of 16 decided"
    assert browser.download_answers() == {get_ids(data, position)[0]: data["cases"][position]["suggestion"]}


def test_spellings_resolve_and_placeholders_are_refused(browser):
    for text in ("unknown", "N/A", "new", "?", "Not sure!"):
        browser.press_keys("t", text, ENTER)
        assert is_placeholder(text) and "placeholder" in browser.get_text("#error")
        browser.press_keys(*[Keys.BACKSPACE] * len(text), Keys.ESCAPE)
    for text in ("iSHA", "7", "иван", "Фома", "фома "):
        browser.press_keys("t", text, ENTER)
    actual = sorted((row["answer"], row["new"]) for row in browser.download_rows())
    assert actual == [("007", ""), ("Isha", ""), ("Иван", ""), ("Фома", "yes"), ("Фома", "yes")]


def test_an_animal_named_earlier_is_offered_first_and_the_review_finishes(browser, data, pages, tmp_path):
    seen = set()
    for position, case in enumerate(data["cases"]):
        probabilities = [candidate["probability"] for candidate in case["candidates"]]
        assert probabilities == sorted(probabilities, reverse=True) and case["probability"] >= probabilities[0]
        assert not browser.find_element("#finished").is_displayed()
        individual = int(get_ids(data, position)[0].partition("-")[0])
        browser.press_keys(*(["1", ENTER] if individual in seen or individual < 12 else ["n"]))
        seen.add(individual)
    assert "16 images named, 0 skipped or left out, 2 new individuals" in browser.get_text("#finished")
    assert len({(id_.partition("-")[0], name) for id_, name in browser.download_answers().items()}) == 10
    shutil.copytree(pages / "gallery", tmp_path / "gallery")
    change = tpu_training.gallery("confirm", tmp_path / "gallery", browser.download_path).change
    assert change.startswith("confirmed 16 images, with 2 new individuals")


def test_comparing_keeps_the_aspect_ratio_and_links_the_zoom(browser):
    get_sizes = "[...document.querySelectorAll('#pair img')].map((each) => each.getBoundingClientRect().toJSON())"
    browser.wait_until(lambda: browser.evaluate("[...document.images].every((image) => image.naturalWidth)"))
    before = browser.evaluate(get_sizes)
    assert [box["width"] / box["height"] for box in before] == pytest.approx([3, 3], rel=0.02)
    browser.press_keys("+", "+")
    zoomed = browser.evaluate(get_sizes)
    ActionChains(browser.driver).drag_and_drop_by_offset(browser.find_element(".pane"), -60, 0).perform()
    for start, middle, end in zip(before, zoomed, browser.evaluate(get_sizes), strict=True):
        assert middle["width"] == pytest.approx(2.25 * start["width"], rel=0.01)
        assert end["x"] == pytest.approx(middle["x"] - 60, abs=2)
    assert all("2024-05-01 · North bay" in caption for caption in browser.get_texts("#pair figcaption"))
    browser.press_keys("t", "AL 8", Keys.DOWN, ENTER)
    assert browser.get_text("#accept") == "Accept seal 8 (Enter)" and browser.get_texts("#pair strong")[1].startswith(
        "seal 8"
    )
    assert len(browser.get_texts("#others .tile")) >= 4


def test_the_grid_accepts_only_what_is_checked(browser, data):
    browser.click("#show-grid")
    browser.evaluate("(document.getElementById('min-probability').value = '0.5')")
    browser.click("#show-grid")
    confident = [case for case in data["cases"] if case["suggestion"] and case["probability"] >= 0.5]
    browser.click(f"#grid-{confident[0]['photos'][0]}")
    browser.click("#accept-grid")
    expected = {data["images"][case["photos"][0]]["id"]: case["suggestion"] for case in confident[1:]}
    assert len(expected) > 4 and browser.download_answers() == expected


def test_the_board_splits_merges_moves_and_names(browser, replace_page):
    data = replace_page("cluster")
    first, second = (case["photos"] for case in data["cases"] if len(case["photos"]) == 4)

    def click_all(*selectors):
        for selector in selectors:
            browser.click(selector)

    click_all(f"#image-{first[0]}", f"#image-{second[0]}", "#merge")
    assert len(set(browser.download_answers().values())) == 1
    click_all(*(f"#image-{row}" for row in second), "#split")
    click_all(f"#image-{second[3]}", f"#group-{first[0]}", f"#image-{second[2]}", "#leave-out", f"#name-{second[0]}")
    browser.press_keys("Bella", ENTER)
    click_all(f"#image-{first[0]}", f"#image-{second[0]}", "#compare")
    assert len(browser.get_texts("dialog[open] .pane")) == 2
    browser.press_keys(ENTER)
    answers = browser.download_answers()
    actual = [answers.get(data["images"][row]["id"]) for row in (*first, *second)]
    assert actual[0].startswith("new-") and actual == [*[actual[0]] * 4, "Bella", "Bella", None, actual[0]]


@pytest.mark.parametrize("view", ["cases", "grid", "board"])
def test_every_control_has_a_name_and_takes_the_focus(browser, view):
    browser.click(f"#show-{view}")
    elements = browser.driver.find_elements(
        "css selector", f"header > button, #{view} :is(button, input, select):enabled"
    )
    visible = [element for element in elements[:25] if element.is_displayed()]
    assert len(visible) > 3 and all(element.accessible_name.strip() for element in visible)
    assert browser.evaluate("[...document.querySelectorAll('*')].every((each) => !each.onclick || each.tabIndex === 0)")
    assert browser.evaluate("[...document.images].every((image) => image.alt)")


@pytest.mark.parametrize("name", BROWSER_NAMES)
def test_blocked_storage_is_reported_before_any_work(name, pages, tmp_path):
    with launch_browser(name, tmp_path, blocks_storage=True) as browser:
        browser.open_page(pages / "identify.html")
        assert browser.find_element("#storage-warning").is_displayed()
        browser.press_keys("n")
        assert len(browser.download_answers()) == 1


@pytest.mark.parametrize("seed", range(2))
def test_random_actions_in_two_tabs_equal_a_plain_model(browser, data, tmp_path, seed):
    tabs = [browser.driver.current_window_handle, browser.open_tab(tmp_path / "page.html")]
    random, expected = np.random.default_rng(seed), {}

    def wait_for_other_tab():
        browser.wait_until(lambda: browser.get_text("#progress") == f"{len(expected)} of 16 decided")

    for step in range(40):
        browser.driver.switch_to.window(tabs[random.integers(2)])
        if random.random() < 0.2:
            browser.driver.refresh()
        wait_for_other_tab()
        position = int(random.integers(len(data["cases"])))
        go_to_case(browser, position)
        (id_,), suggestion = get_ids(data, position), data["cases"][position]["suggestion"]
        name, action = KNOWN_NAMES[step % 12], random.choice(["enter", "skip", "type", "new", "undone"])
        keys = {"enter": [ENTER], "skip": "s", "type": ["t", name.upper(), ENTER], "new": "n", "undone": "nu"}
        browser.press_keys(*keys[action])
        if action != "undone":
            outcomes = {"enter": expected.get(id_) or suggestion or "new", "skip": "", "type": name, "new": "new"}
            expected[id_] = outcomes[action]
    answers = browser.download_answers()
    new_names = [name for name in answers.values() if name.startswith("new-")]
    assert len(set(new_names)) == len(new_names) > 0
    actual = {id_: "new" if name in new_names else name for id_, name in answers.items()}
    assert actual == {id_: name for id_, name in expected.items() if name}
