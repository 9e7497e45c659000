"""Ensembles and Python models, written for a test."""

import textwrap


def step(model, inputs, outputs, version=-1):
    """Tensors are given as `the_models=the_ensembles`, or as one name for both, with spaces between."""
    maps = [
        f'{side}_map {{ key: "{pair.partition("=")[0]}" value: "{pair.rpartition("=")[2]}" }}'
        for side, pairs in (("input", inputs), ("output", outputs))
        for pair in pairs.split()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}\n'


def ensemble(tensors, *steps):
    return f'platform: "ensemble"\n{tensors}\nensemble_scheduling {{\n{"".join(steps)}}}\n'


def add_ensemble(repository, name, config):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)


def add_python_model(repository, name, config, body):
    """`body` makes the array `y` from the array `x`. In it, `call(model, x)` gives another model's `y`."""
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(f'backend: "python"\n{config}')
    body = textwrap.indent(textwrap.dedent(body), "    ")
    (repository / name / "1" / "model.py").write_text(_SCRIPT.format(body=body))


_SCRIPT = """
import time

import triton_python_backend_utils as pb_utils


def call(model, x):
    inputs = [pb_utils.Tensor("x", x)]
    response = pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=["y"]).exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, "y").as_numpy()


def respond(x):
{body}
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])


class TritonPythonModel:
    def execute(self, requests):
        return [respond(pb_utils.get_input_tensor_by_name(each, "x").as_numpy()) for each in requests]
"""
