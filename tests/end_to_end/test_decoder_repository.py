"""Language models that a repository does not serve as text."""

import dinfer
from tests.support.decoders import export


def test_what_cannot_generate_fails_its_own_load(shared, caplog):
    for name in "tensors", "template", "listed":
        export(shared.folder / name / "1", blocks=1)
        (shared.folder / name / "dinfer.yaml").write_text(f"generate: {name != 'tensors'}")
    (shared.folder / "template/1/chat_template.jinja").write_text("{% for")
    (shared.folder / "listed/config.pbtxt").write_text(
        'input { name: "input_ids" data_type: TYPE_INT64 dims: [-1, -1] }'
    )
    with dinfer.Client(shared.load(failing=["template", "listed"]).address) as client:
        problems = {each["name"]: each["problem"] for each in client.status()["models"]}
    assert "chat template" in problems["template"]
    assert "may list no tensors" in problems["listed"]
    assert "tensors is served as tensors, cache and all; --generate" in caplog.text
