"""Where the sizes of each built-in model can be checked."""

from rankplan.readers.models.families import load_data


def builtin_citations() -> dict[str, str]:
    return {
        name: series["source"]
        for series in load_data("models.toml")["series"]
        for name in series["models"]
    }
