"""What one `dinfer run` is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dinfer.measure.verify.bounds import Bounds
from dinfer.runtime.load_settings import LoadSettings
from dinfer.tools.tensors.inputs import InputFiles


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    model: str
    signature: str | None
    subgraph: int | None
    plan_file: Path | None
    load: LoadSettings

    remote: list[str] | None
    ray: str | None
    token_file: Path | None

    inputs: InputFiles
    samples: InputFiles | None
    """For tuning, in place of `inputs`."""
    iterations: int | None
    at_once: int
    threshold_ms: float

    output_names: Sequence[str] | None
    output_files: Sequence[str]
    dequantize: bool
    top: int | None
    label_file: Path | None

    compare_files: Sequence[str]
    compare_backends: Sequence[str] | None
    compare_stock: bool
    bounds: Bounds

    print_layers: bool
    write_layers: bool
    draw: bool
    profile: bool
    json_profile: bool
    network_details: bool
    trace: Path | None
    counter_period: float | None

    @property
    def times_layers(self) -> bool:
        return any((self.json_profile, self.network_details, self.profile, self.trace))
