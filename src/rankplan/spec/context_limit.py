"""The longest request that a server is started to accept."""

from rankplan.spec.job import Serving
from rankplan.spec.model import Model

_SGLANG_MARGIN_TOKENS = 6  # its longest prompt is this much shorter than the context


def beyond_context(model: Model, serving: Serving) -> bool:
    """The plan warns of this. An engine starts only once it is told that this is meant."""
    return model.max_context is not None and serving.longest_request_tokens > model.max_context


def context_limit(model: Model, serving: Serving) -> tuple[str, int]:
    """The engine's flag, and its value in tokens."""
    if serving.engine != "sglang":
        return "--max-model-len", serving.longest_request_tokens
    prompt_tokens = serving.input_tokens.longest + _SGLANG_MARGIN_TOKENS
    tokens = max(serving.longest_request_tokens, prompt_tokens)
    if model.max_context is not None and not beyond_context(model, serving):
        tokens = min(tokens, model.max_context)
    return "--context-length", tokens
