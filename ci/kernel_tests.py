"""A pytest plugin that keeps one share of the tests which run the kernels, for ci/gpu."""


def pytest_addoption(parser):
    parser.addoption(
        "--share", default="0/1", metavar="I/N", help="take every Nth test from the Ith"
    )
    parser.addoption("--one-per-file", action="store_true")


def pytest_collection_modifyitems(config, items):
    chosen = [
        item
        for item in items
        if {"backend", "kernels"} & set(item.fixturenames) and not item.get_closest_marker("gpu")
    ]
    if config.option.one_per_file:
        chosen = [item for item in chosen if not item.get_closest_marker("slow")]
        chosen = list({item.path: item for item in chosen}.values())
    index, count = map(int, config.option.share.split("/"))
    items[:] = chosen[index::count]
