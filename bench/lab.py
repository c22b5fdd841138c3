"""What a case works with: the data, the tools' commands and the oracle."""

import json
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from bench.data import Data
from bench.environments import ORACLE, OURS, ROOT, install_peer, peer_version
from bench.measure import Measurement, measure
from mmbpe.runtime.integrity import Json

log = logging.getLogger(__name__)

Command = list[str]
_DOWNLOAD_LLAMA = ("download", "-q", "--no-deps", "llama-models==0.3.0")
_RUN_A_JOB = (
    "import sys; sys.path.append({root!r}); "
    "from bench.jobs.{module} import {function} as job; "
    "from bench.jobs.common import run; run(job)"
)


def cli(*arguments: object) -> Command:
    return [sys.executable, "-m", "mmbpe", *map(str, arguments)]


@dataclass
class Lab:
    data: Data
    scratch: Path  # emptied for each case

    def job(self, tool: str, name: str, /, **arguments: object) -> Command:
        """The command that calls `name`, a "module.function" of bench.jobs, in a tool's Python."""
        module, function = name.split(".")
        program = _RUN_A_JOB.format(root=str(ROOT), module=module, function=function)
        return [*self._python(tool), "-c", program, json.dumps(arguments, default=str)]

    def cli(self, tool: str, *arguments: object) -> Command:
        """The command line of this checkout, or of the release."""
        return [*self._python(tool), *cli(*arguments)[1:]]

    def _python(self, tool: str) -> Command:
        return [sys.executable] if tool == OURS else [str(install_peer(self.data.root, tool)), "-I"]

    def run(self, command: Command, folder: Path | None = None) -> Measurement:
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("MMBPE_")
        }
        environment["MMBPE_HOME"] = str(self.scratch / "home")  # so each case starts cold
        return measure(command, folder or self.scratch, environment)

    def ask(self, command: Command, folder: Path | None = None) -> Json:
        """What a command prints as JSON."""
        answer: Json = json.loads(self.run(command, folder).output)
        return answer

    def gpt2(self) -> Path:
        """The folder of GPT-2's tokenizer files."""
        folder = self.data.root / "gpt2"
        if not (folder / "gpt2.tiktoken").exists():
            self.run(self.job(ORACLE, "oracle.fetch_gpt2", folder=folder))
        return folder

    def llama3(self) -> Path:
        """The folder of Llama 3's tokenizer.json, made from the ranks in Meta's package."""
        folder = self.data.root / "llama3"
        if not (folder / "tokenizer.json").exists():
            wheels = self.data.root / "llama-models"
            self.run([sys.executable, "-m", "pip", *_DOWNLOAD_LLAMA, "-d", str(wheels)])
            with ZipFile(next(wheels.glob("*.whl"))) as wheel:
                ranks = wheel.extract("llama_models/llama3/tokenizer.model", wheels)
            folder.mkdir(exist_ok=True)
            self.run(self.job(ORACLE, "oracle.convert_llama3", ranks_file=ranks, folder=folder))
        return folder

    def expected_ids(self, corpus: Path, tokenizer: Path, limit: int | None = None) -> Json:
        """The hash of the oracle's ids for the first `limit` documents."""
        file = tokenizer / "tokenizer.json"

        def encode() -> Json:
            log.info("Encoding %s with %s, to check our ids", corpus.name, ORACLE)
            return self.ask(
                self.job(ORACLE, "oracle.ids", corpus=corpus, tokenizer=file, limit=limit)
            )

        inputs = [self.data.identity(corpus), self.data.identity(file)]
        return self.data.remembered([*inputs, peer_version(ORACLE), limit], encode)
