"""Fetches a tokenizer's files from the Hugging Face Hub."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from mmbpe.errors import Error
from mmbpe.tokenizer.formats import gpt2_files, hf_config, hf_json, tiktoken_file

Result = TypeVar("Result")

_MODEL_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@\w[\w./-]*)?", re.ASCII)
# By name, since the HTTP library of huggingface_hub depends on its release.
_BROKEN = {"TransportError", "RequestException"}
# The first of these sets of files that a model has is its tokenizer.
MAIN_FILES = (
    (hf_json.FILE_NAME,),
    (gpt2_files.VOCAB_NAME, gpt2_files.MERGES_NAME),
    ("tekken.json",),
    ("tokenizer.model",),
    ("spiece.model",),
    ("sentencepiece.bpe.model",),
)


def could_be_model_name(source: str) -> bool:
    """Whether to ask the Hub for a path that does not exist. A plain slip stays off the network."""
    if (match := _MODEL_NAME.fullmatch(source)) is None:
        return False
    path = Path(match[1])
    is_file_name = path.suffix.lower() in (".json", ".txt", ".model", tiktoken_file.SUFFIX)
    return not is_file_name and not ("/" in match[1] and path.parent.is_dir())


def download(source: str) -> Path:
    """The main file of the tokenizer of `NAME[@REVISION]`, in huggingface_hub's cache."""
    try:
        from huggingface_hub import errors
    except ImportError:
        raise Error(
            f"{source}: no such file or folder. If it is a model on the Hugging Face Hub, "
            "install the extra that fetches those: pip install 'mmbpe[hub]'"
        ) from None
    model = _Repository(source)
    try:
        main = next(filter(None, map(model.fetch_all, MAIN_FILES)), None)
    except Error:
        raise
    except errors.GatedRepoError as error:
        raise Error(
            f"{source} is a gated model. Accept its terms on its page of the Hugging Face Hub, "
            "and log in with `hf auth login` or by setting HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Error(
            f"{model.name} has no branch, tag or commit {model.revision!r} on the Hugging Face "
            "Hub. Check what follows the @."
        ) from error
    except Exception as error:  # the classes differ with huggingface_hub's HTTP library
        raise Error(
            f"{source}: no such file or folder, and the Hugging Face Hub did not serve a model of "
            "that name. Check the name and the connection, and for a private model log in with "
            f"`hf auth login`.\n({_reason(error)})"
        ) from error
    if main is None:
        raise Error(
            f"{source}: no such file or folder, and the Hugging Face Hub has no tokenizer.json or "
            "other tokenizer file under that name. Check the name."
        )
    model.fetch_side_files(main.parent)
    return main


class _Repository:
    def __init__(self, source: str) -> None:
        from mmbpe.corpus.sources.remote.hub import HubClient

        self._client = HubClient(source, {})
        self.name, _, revision = source.partition("@")
        self.revision = revision or None

    def fetch(self, file_name: str) -> Path | None:
        """None only if the model is known to have no such file."""
        from huggingface_hub import errors, hf_hub_download

        try:
            download = partial(hf_hub_download, self.name, file_name, revision=self.revision)
            return Path(self._patiently(download, retries_itself=True))
        except errors.EntryNotFoundError as error:
            # A mirror answers 404 without the Hub's header, which passes for an outage.
            is_local = isinstance(error, errors.LocalEntryNotFoundError)
            out_of_reach = is_local and not _is_404(error)
            if out_of_reach and not self._is_known(file_name, self.revision):
                raise
            return None

    def fetch_all(self, file_names: tuple[str, ...]) -> Path | None:
        path = None
        for file_name in file_names:
            if (path := self.fetch(file_name)) is None:
                break
        return path

    def fetch_side_files(self, snapshot: Path) -> None:
        """A snapshot never changes, so the Hub is asked only once about each of its files."""
        wanted = hf_config.SIDE_NAMES[0]
        try:
            for wanted in hf_config.SIDE_NAMES:
                if not self._is_known(wanted, snapshot.name):
                    self._fetch_into(snapshot, wanted)
            if (snapshot / hf_config.TEMPLATE_NAME).exists():
                wanted = hf_config.TEMPLATES_FOLDER
                for wanted in self._named_templates():
                    self._fetch_into(snapshot, wanted)
        except Exception as error:
            raise Error(
                f"The Hugging Face Hub did not serve {wanted} of {self.name}, nor say that there "
                "is none. It may set the end token, added tokens or the chat template, so try "
                f"again when the Hub answers. To go by the files at hand, load {snapshot}\n"
                f"({_reason(error)})"
            ) from error

    def _fetch_into(self, snapshot: Path, file_name: str) -> None:
        if self.fetch(file_name) not in (None, snapshot / file_name):
            raise Error("The model changed while it was being fetched.")

    def _is_known(self, file_name: str, revision: str | None) -> bool:
        """Whether the cache holds the file, or the Hub's answer that there is none."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, file_name, revision=revision) is not None

    def _named_templates(self) -> list[str]:
        from huggingface_hub import constants, errors, get_session
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        def listed() -> Any:  # `list_repo_tree` would wait for ever on a silent connection
            route = f"{self.name}/tree/{quote(self.revision or 'main', '')}"
            url = f"{constants.ENDPOINT}/api/models/{route}/{hf_config.TEMPLATES_FOLDER}"
            answer = get_session().get(url, headers=build_hf_headers(), timeout=30)
            hf_raise_for_status(answer)
            return answer.json()

        try:
            paths = [each["path"] for each in self._patiently(listed)]
        except errors.OfflineModeIsEnabled:
            return []
        except errors.HfHubHTTPError as error:
            if not _is_404(error):
                raise
            return []
        return [path for path in paths if path.endswith(".jinja")]

    def _patiently(self, request: Callable[[], Result], *, retries_itself: bool = False) -> Result:
        """Waits as for a remote input. An error that no wait would mend comes as it is."""
        from mmbpe.corpus.sources.remote.client import Fault, retry_after_in

        def attempt() -> Result | Exception:
            try:
                return request()
            except Exception as error:
                if (answer := _answer_in(error)) is not None:
                    fault = Fault(answer.status_code, "", retry_after_in(answer.headers))
                elif _BROKEN.intersection(kind.__name__ for kind in type(error).__mro__):
                    fault = Fault(None, type(error).__name__)
                else:
                    return error
                if fault.is_throttling or (fault.may_pass and not retries_itself):
                    raise fault from None
                return error

        if isinstance(outcome := self._client.retrying(self.name, attempt), Exception):
            raise outcome
        return outcome


def _answer_in(error: BaseException) -> Any:
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer for answer in answers if answer is not None), None)


def _is_404(error: BaseException) -> bool:
    return getattr(_answer_in(error), "status_code", None) == 404


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
