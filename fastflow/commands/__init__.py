"""The commands of ``python -m fastflow``: a module each, with ``main(argv) -> int``."""
