"""Where the sizes of each built-in model can be checked."""

from rankplan.catalog import data_file


def builtin_citations() -> dict[str, str]:
    return {
        name: series["source"]
        for series in data_file("models")["series"]
        for name in series["models"]
    }
