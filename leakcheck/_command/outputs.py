"""Sends each report format to the file or descriptor that the options name."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import TextIO

from leakcheck._analysis.findings import Findings
from leakcheck._command import suppressions
from leakcheck._command.options import Options
from leakcheck._report import baseline_file, text
from leakcheck._support.input import InputError

_PLACEHOLDER = re.compile(r"%(q\{[^}]*\}|.?)", re.S)
_STANDARD_OUTPUT = 1

_Write = Callable[[Findings, TextIO], object]


def _expand(template: str, pid: int) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1].startswith("q{"):
            name = match[1][2:-1]
            if name not in os.environ:
                raise InputError(f"{template}: the environment variable {name} is not set")
            return os.environ[name]
        if match[1] not in ("p", "n", "%"):
            raise InputError(f"{template}: expected %p, %q{{VAR}}, %n or %%, not {match[0]}")
        return {"p": str(pid), "n": "1", "%": "%"}[match[1]]

    return _PLACEHOLDER.sub(replace, template)


def _is_per_process(destination: str | int) -> bool:
    return isinstance(destination, str) and "p" in _PLACEHOLDER.findall(destination)


@contextmanager
def _naming(destination: str | int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = destination if isinstance(destination, str) else f"descriptor {destination}"
        raise InputError(f"cannot write a report to {name}: {error.strerror}") from None


def _write_to(destination: str | int, findings: Findings, write: _Write) -> None:
    if isinstance(destination, str):
        destination = _expand(destination, findings.program.pid)
    with _naming(destination):
        if isinstance(destination, str):
            os.makedirs(os.path.dirname(destination) or os.curdir, exist_ok=True)
        with open(destination, "w", encoding="utf-8", closefd=isinstance(destination, str)) as stream:
            write(findings, stream)


def _format(module: str, *arguments: object) -> _Write:
    def write(findings: Findings, stream: TextIO) -> None:
        stream.write(import_module(f"leakcheck._report.{module}").render(findings, *arguments))

    return write


class Outputs:
    """Writes a run's reports. It checks their destinations before the program starts, so that no run is wasted."""

    def __init__(self, options: Options) -> None:
        if options.xml and options.xml_file is None and "--xml-socket" not in options.ignored:
            raise InputError("--xml=yes needs --xml-file=FILE")
        self._options = options
        generate = partial(suppressions.generate, leak_resolution=options.leak_resolution)
        self._layout = text.Layout(
            # With XML valgrind prints no text. We still print what fails the gate.
            verbosity=0 if options.writes_xml and options.log_file is None else options.verbosity,
            banner=True,
            for_ctest=options.log_file is not None,  # CTest always passes --log-file.
            list_suppressions=options.show_error_list != "no" or options.verbosity > 1,
            list_suppressed=options.show_error_list == "all",
            markers=options.error_markers,
            fullpath_after=options.fullpath_after,
            suppression_for=generate if options.gen_suppressions else None,
        )
        write_xml = _format("valgrind_xml", options.given, self._layout.suppression_for)
        wanted: list[tuple[str | int | None, _Write]] = [
            (options.log_file, self._write_text),
            (options.xml_file if options.writes_xml else None, write_xml),
            (options.json_file, _format("json_report")),
            (options.junit_file, _format("junit")),
            (options.html_file, _format("html_page")),
            (options.sarif_file, _format("sarif")),
            (options.gitlab_file, _format("gitlab")),
            (_STANDARD_OUTPUT if options.annotate else None, _format("github")),
        ]
        self._files = [(destination, write) for destination, write in wanted if destination is not None]
        for destination, _ in self._files:
            self._check(destination)
        if options.write_baseline:
            self._check(options.write_baseline)
        if options.report_dir:
            self._check(os.path.join(options.report_dir, "%p.json"))

    @staticmethod
    def _check(destination: str | int) -> None:
        if isinstance(destination, int):
            with _naming(destination):
                os.write(destination, b"")
            return
        path = _expand(destination, os.getpid())
        existing = os.path.abspath(path)
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        is_whole_path = existing == os.path.abspath(path)
        if os.path.isdir(existing) == is_whole_path:
            cause = "it is a folder" if is_whole_path else f"{existing} is not a folder"
            raise InputError(f"cannot write a report to {path}: {cause}")
        if os.path.exists(existing) and not os.access(existing, os.W_OK):
            raise InputError(f"cannot write a report to {path}: {existing} is not writable")

    def _write_text(self, findings: Findings, stream: TextIO) -> None:
        text.write(findings, self._layout, stream)

    def _print(self, findings: Findings) -> None:
        text.print_findings(findings, self._layout)

    def write(self, findings: Findings, by_process: Callable[[], list[Findings]]) -> None:
        """Write every output. If one fails, the rest are still written and the text is not lost."""
        failures = []
        if self._options.log_file is None:
            self._print(findings)
        jobs = [partial(self._write_one, *file, findings, by_process) for file in self._files]
        for job in (*jobs, partial(self._write_baseline, findings), partial(self._write_to_folder, findings)):
            try:
                job()
            except InputError as error:
                failures.append(str(error))
        if failures:
            if self._options.log_file is not None:
                self._print(findings)
            raise InputError("; ".join(failures))

    @staticmethod
    def _write_one(
        destination: str | int, write: _Write, findings: Findings, by_process: Callable[[], list[Findings]]
    ) -> None:
        for part in by_process() if _is_per_process(destination) else [findings]:
            _write_to(destination, part, write)

    def _write_baseline(self, findings: Findings) -> None:
        if self._options.write_baseline:
            # It is rendered first, so that a refusal leaves the old baseline whole.
            rendered = baseline_file.render(findings, self._options.leak_resolution)
            _write_to(self._options.write_baseline, findings, lambda _, stream: stream.write(rendered))

    def _write_to_folder(self, findings: Findings) -> None:
        if self._options.report_dir:
            program = findings.program
            rank = "" if program.rank is None else f"rank{program.rank}-"
            host = re.sub(r"[^\w.-]", "_", program.host)
            name = f"leakcheck-{rank}{host}-{program.pid}-{os.urandom(4).hex()}.json"
            template = os.path.join(self._options.report_dir, name)
            # Under another name at first, so that a merge never reads half a report.
            _write_to(f"{template}.part", findings, _format("json_report"))
            path = _expand(template, program.pid)
            with _naming(path):
                os.rename(f"{path}.part", path)
