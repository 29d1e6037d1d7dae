"""The files that MCONV_DUMP asks for."""

from __future__ import annotations

import itertools
from collections import Counter
from contextlib import suppress
from pathlib import Path

from mconv.errors import UsageError
from mconv.ir.graph import Graph
from mconv.ir.printer import format_graph
from mconv.support.text import printable


class Dump:
    """The numbered files of one conversion. If the folder has a dump already, they go into run-2/, run-3/ and so on."""

    def __init__(self, root: Path) -> None:
        self.root = self.folder = root
        # The model that was read last, and its target.
        self.subject = ""
        self._count = 0

    def write(self, graph: Graph, step: str, fired: Counter[str]) -> None:
        self._count += 1
        name = f"{self._count:02}-{step}.txt"
        header = [f'{self.subject}, after "{step}": {len(graph.nodes)} nodes']
        header += [f"fired {count} x {rule}" for rule, count in fired.most_common()]
        text = "".join(f"; {printable(line)}\n" for line in header) + format_graph(graph)
        try:
            if self._count == 1:
                self._claim_folder(name)
            (self.folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            message = f"cannot write the dump into {self.folder}: {error.strerror}"
            raise UsageError(message, "set MCONV_DUMP to a folder that can be written, or unset it") from None

    def _claim_folder(self, first_file: str) -> None:
        """Only one process can create the first file, so conversions that run side by side stay apart."""
        for number in itertools.count(2):
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (self.folder / first_file).touch(exist_ok=False)
                return
            self.folder = self.root / f"run-{number}"
