"""Rejects a Python for which torch has no wheel. It uses no syntax that an old Python 3 cannot parse."""

import sys

MIN_VERSION = (3, 11)
MAX_VERSION = (3, 15)


def check_python_version() -> None:
    version = sys.version_info[:2]
    if not MIN_VERSION <= version <= MAX_VERSION:
        oldest, newest, actual = (".".join(map(str, parts)) for parts in (MIN_VERSION, MAX_VERSION, version))
        sys.exit(
            f"error: ferrofm needs Python {oldest} to {newest}, as torch does, and {sys.executable} is "
            f"Python {actual}. Use another one's pip, or give it to make as PYTHON=python{oldest}"
        )


if __name__ == "__main__":
    check_python_version()
