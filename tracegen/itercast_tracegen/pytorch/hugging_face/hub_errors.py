"""Says why a Hugging Face model's files cannot be had. transformers' own advice is for its API."""

from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError

from itercast_schemas.errors import ExportError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_OR_A_FOLDER = "Only its config.json is needed, so hf:FOLDER with a copy of that file works too."


@contextmanager
def explaining_hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        chain: list[BaseException] = [error]
        while earlier := chain[-1].__cause__ or chain[-1].__context__:
            chain.append(earlier)
        # The innermost is the cause: a refusal comes wrapped as a file that is not in the cache.
        reason = next(filter(None, map(_reason, reversed(chain))), None)
        if reason is None:
            raise
        raise ExportError(f"hf:{source}: {reason}") from error


def _reason(error: BaseException) -> str | None:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"the model is gated. Ask for access on its page on the Hub, and {_LOG_IN}. "
            f"{_OR_A_FOLDER}"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            "no such folder, and the Hub shows no model of that name. Check the spelling. "
            f"If the model is private, {_LOG_IN}."
        )
    if isinstance(error, errors.HFValidationError):
        return "no such folder, and no name of a model either, which has the form OWNER/MODEL."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = f"Check your access, and {_LOG_IN}" if status in (401, 403) else "Try again later"
        return f"the Hub answered with HTTP status {status}. {advice}. {_OR_A_FOLDER}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        cause = "offline mode is on (HF_HUB_OFFLINE)"
        if not constants.HF_HUB_OFFLINE:
            cause = "the Hub cannot be reached"
        return f"no such folder, the model is not in the cache, and {cause}. {_OR_A_FOLDER}"
    if isinstance(error, UnicodeDecodeError | JSONDecodeError):
        return f"its configuration is not valid JSON: {error}."
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"cannot use {error.filename}: {error.strerror}."
    return None
