"""Checks the lowering to TOSA on every stateless TFLite model in the folder DINFER_CORPUS. It takes minutes.

    python -m scripts.verify_tosa [PART_OF_A_NAME ...]

Each model is compared with the reference backend by `dinfer verify -c tosa`, layer by layer and end to end.
One that lowers wholly is also converted, and Arm's validator checks the file. It exits with 1 on any failure.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from tests.support import corpus, tosa
from tests.support.command import command


def worst(outputs: list[dict[str, Any]]) -> str:
    differences = [output["difference"] for output in outputs if output["difference"]]
    steps = max((found["steps"] or 0 for found in differences), default=0)
    shares = ((found["largest"] or 0) / (found["peak"] or 1) for found in differences if not found["steps"])
    return f"{steps:g} steps, {max(shares, default=0):.1e} of a float's peak"


def conversion_problem(source: Path, shapes: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        result = command(f"convert '{source}' {shapes} --out '{folder}/model.tosa'")
        try:
            assert result.status == 0, result.err
            tosa.validate(Path(folder, "model.tosa"))
        except AssertionError as error:
            return str(error)[:1000]
    return None


def passes(model: dict[str, Any]) -> bool:
    source = corpus.path(model["name"])
    sizes = {info["name"]: info["shape"] for info in model["inputs"] if info["name"]}
    sizes |= model.get("tested_shapes", {})
    shapes = " ".join(f"--shape '{name}={','.join(map(str, dims))}'" for name, dims in sizes.items() if dims)
    result = command(f"verify '{source}' -c tosa {shapes} --threads 1 --json")
    if not result.out:
        print(f"{model['name']}\n  FAILED: {result.err}")
        return False
    report = json.loads(result.out)
    layers = report["layers"]
    left = Counter(layer["op"].partition(".")[2] for layer in layers if layer["status"] == "skipped")
    print(
        f"{model['name']:<38}{len(layers) - left.total():>4}/{len(layers):<3} on tosa. "
        f"Worst layer: {worst([output for layer in layers for output in layer['outputs']])}. "
        f"Outputs: {worst(report['outputs'])}. {dict(left) or ''}"
    )
    # With nothing lowered there is nothing to compare, which `verify` counts as a failure.
    problem = report["problem"] if left.total() < len(layers) else None
    if problem := problem or (None if left else conversion_problem(source, shapes)):
        print(f"  FAILED: {problem}")
    return not problem


if __name__ == "__main__":
    models = [
        model
        for model in corpus.manifest()["models"]
        if model["name"].endswith(".tflite") and not model["stateful"]
        if any(part in model["name"] for part in sys.argv[1:] or [""])
    ]
    if not models:
        sys.exit("There is no such model. DINFER_CORPUS has to name a folder with a manifest.json.")
    sys.exit(sum(not passes(model) for model in models) > 0)
