"""A config.json from the Hugging Face hub, with the commit that it came from."""

from pathlib import Path

from rankplan.errors import InputError
from rankplan.readers.models.source import CONFIG_NAME, Source, read_config

_TIMEOUT_S = 5


class HubUnavailableError(InputError):
    """The hub gave no config, so a built-in copy may stand in."""


def hub_source(hub_id: str, revision: str | None) -> Source:
    path = _download(hub_id, revision)
    return Source(
        config=read_config(path),
        name=hub_id.partition("/")[2],
        file=f"{hub_id}/{CONFIG_NAME}",
        hub_id=hub_id,
        revision=path.parent.name,  # the cache keeps files under snapshots/<commit>/
    )


def _download(hub_id: str, revision: str | None) -> Path:
    try:
        import huggingface_hub as hub
        from huggingface_hub.errors import RevisionNotFoundError
    except ImportError:
        raise HubUnavailableError(
            "reading from the hub needs the `hub` extra",
            remedy="Check the path, or install rankplan[hub].",
        ) from None
    try:
        # One short request first: a download retries for half a minute when there is no network.
        url = hub.hf_hub_url(hub_id, CONFIG_NAME, revision=revision)
        hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S)
        return Path(hub.hf_hub_download(hub_id, CONFIG_NAME, revision=revision))
    except RevisionNotFoundError:
        raise InputError(
            f"{hub_id} has no revision {revision!r:.80}",
            place="model.revision",
            remedy="Give one of its branches, tags or commits.",
        ) from None
    except Exception as error:  # the client's errors change with its HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
    try:
        cached = hub.try_to_load_from_cache(hub_id, CONFIG_NAME, revision=revision)
    except (OSError, ValueError):
        cached = None
    if isinstance(cached, str):
        return Path(cached)
    if status in (401, 403, 404):
        raise HubUnavailableError(
            f"the hub has no such model, or none open to you (HTTP {status})",
            remedy="Check the path or the id; for a gated model, set HF_TOKEN.",
        )
    raise HubUnavailableError(
        "the hub could not be reached", remedy="Check the path, or download its config.json."
    )
