"""Write the optional files of a verification: the HTML report and the reproducer."""

from dataclasses import dataclass
from pathlib import Path

from cnnx.api.output_paths import OutputFormat, OutputTarget
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, open_atomic_file
from cnnx.verification.report.reproducer import Reproducer
from cnnx.verification.report.results import Report


@dataclass(frozen=True)
class Artifacts:
    report_path: PathLike | None
    reproducer_path: PathLike | None

    def list_outputs(self) -> list[OutputTarget]:
        targets: list[OutputTarget] = []
        if self.report_path:
            targets.append((self.report_path, OutputFormat.HTML))
        if path := self.reproducer_path:
            if not Path(path).name:
                raise CnnxError(f"{path} is not a regular file. Specify a file path.")
            model_path, *npz_paths = Reproducer.get_paths(path)
            targets.append((model_path, OutputFormat.ONNX))
            targets += [(npz_path, OutputFormat.NPZ) for npz_path in npz_paths]
        return targets

    def write(self, report: Report) -> Report:
        if (path := self.reproducer_path) and report.reproducer is not None:
            report.reproducer.save(path)
            report.attachments["repro"] = str(path)
        elif path:
            report.notes.append(f"No failing subgraph was found, so {path} was not written.")
        if self.report_path:
            from cnnx.verification.report.html_report import render_html_report

            with open_atomic_file(Path(self.report_path)) as file:
                file.write(render_html_report(report).encode(errors="backslashreplace"))
            report.attachments["report"] = str(self.report_path)
        return report
