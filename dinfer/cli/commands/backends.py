from typing import Any

from dinfer.cli.flags import shared as flags


def backends(as_json: flags.AsJson = False) -> None:
    """List the installed backends, and what each supports."""
    from dinfer.backend.registry import installed
    from dinfer.cli import console

    entries = list(map(_describe, installed()))
    if as_json:
        console.print_json({"backends": entries})
        return
    console.print_table(
        ("Backend", "Supports", "Options"),
        (
            (
                entry["name"],
                entry["supports"] if entry["available"] else entry["reason"],
                ", ".join(f"{key}={default!r}" for key, default in entry["options"].items()),
            )
            for entry in entries
        ),
    )


def _describe(name: str) -> dict[str, Any]:
    from dinfer.backend.registry import BackendChoice

    try:
        backend = BackendChoice(name, name).create()
        backend.device()
    except Exception as error:
        return {"name": name, "available": False, "reason": str(error), "supports": "", "options": {}}
    return {
        "name": name,
        "available": True,
        "reason": "",
        "supports": backend.summary,
        "options": dict(backend.defaults),
    }
