"""What a language model is installed and offered as."""

import hashlib
from dataclasses import astuple, replace

from dinfer.compiler.planner import Plan
from dinfer.errors import ModelError
from dinfer.ir.graph import Graph
from dinfer.ir.graph.decoder import decoder_of, token_bytes
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wiring import Wiring
from dinfer.serving.gateway.catalogue import Offer, Policy
from dinfer.serving.gateway.contract import Contract, TensorSpec
from dinfer.serving.gateway.monitoring.outline import outline_of
from dinfer.serving.generation import triton
from dinfer.serving.generation.files import Generation, LanguageFiles
from dinfer.serving.generation.reading import check_libraries, read_decoder
from dinfer.serving.generation.steps import Abilities
from dinfer.serving.repository import Configuration, Version


def read_to_serve(
    version: Version, configuration: Configuration, graph: Graph, settings: LoadSettings
) -> tuple[Graph, LanguageFiles]:
    listed = configuration.listing
    if listed and (listed.inputs or listed.outputs or listed.made_inputs):
        raise ModelError(
            "A model that generates text takes and gives text, so its config may list no tensors."
        )
    if configuration.checks:
        raise ModelError("A model that generates text takes no checks, since they compare tensors.")
    check_libraries()
    from dinfer.serving.generation.language import Language

    graph, files = read_decoder(version.source, graph, settings)
    Language(files, 1)  # a broken tokenizer or template is to fail the load, and not every request
    # A gateway keeps the files that it first got for a plan, so other files must make another plan.
    digest = hashlib.sha256(repr(astuple(files)).encode(errors="replace")).hexdigest()
    return replace(graph, details={**graph.details, "language": digest}), files


def offer_of(
    plan: Plan, wiring: Wiring, files: LanguageFiles, abilities: Abilities, policy: Policy, notes: list[str]
) -> Offer:
    decoder, notes = decoder_of(plan.graph), [*notes]
    assert decoder is not None
    if abilities.piece == 1 < decoder.max_context:
        notes.append(
            "Prompts are read token by token, which is slow: the export cannot take several after a cache."
        )
    if decoder.mixes_tokens:
        notes.append(
            "It quantizes dynamically, so each stream takes its own steps, and its prompt in one piece."
        )
    elif not abilities.joins and decoder.max_streams > 1:
        notes.append("Each stream takes its own steps: the export cannot take rows of different lengths.")
    if not files.chat_template:
        notes.append("It has no chat template, so it continues texts but answers no chats.")
    if (policy.max_batch or 0) > 1:
        notes.append("max_batch does not apply to it; max_streams limits the streams that share a step.")
    inputs, outputs = (
        {info.name: TensorSpec(info, info.name) for info in side}
        for side in triton.tensors(bool(files.chat_template))
    )
    return Offer(
        wiring.plan_id,
        replace(policy, decoupled=True, generates=True, max_batch=0, batch_delay=0.0, preferred_batches=()),
        notes=tuple(notes),
        outline=outline_of(plan),
        contract=Contract(inputs, outputs, wiring.platform, plan.stages[0].backend),
        generation=Generation(decoder, files, abilities, token_bytes(plan.graph, plan.graph.state)),
    )
