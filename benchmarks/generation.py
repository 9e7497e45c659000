"""SmolLM2-135M in int4 through `dinfer serve --generate`, beside onnxruntime-genai on the same cores.

    python benchmarks/generation.py

Run it on an idle machine, after `make genai`. It first exports the model to ~/.cache/dinfer-benchmarks.
The contenders take turns. It exits with 1 if a target is missed, or if dinfer's greedy text is not that of a
plain onnxruntime loop.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
from measuring import Row, report  # first, since it turns onnxruntime's telemetry off

# isort: split
from contenders import streaming
from contenders.language_model import LanguageModel, Prompt, exported
from contenders.processes import clean_up_on_sigterm
from contenders.streaming import Answer, Generate

CONTEXTS, NEW_TOKENS = (32, 1000), 64
ONE, TWO = "one stage", "two stages"
RATE_TARGETS = {ONE: 0.9, TWO: 0.8}
FIRST_TOKEN_TARGET, TOTAL_TARGET, KILOBYTES_TARGET = 1.1, 1.5, 50


def together(generate: Generate, prompts: Sequence[Prompt]) -> list[Answer]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(generate, prompts, [NEW_TOKENS] * len(prompts)))


def total_rate(answers: Sequence[Answer]) -> float:
    """While all of them are past their prompts, as one stream's rate also leaves its prompt out."""
    start, end = max(each.arrivals[0] for each in answers), min(each.arrivals[-1] for each in answers)
    if start >= end:
        sys.exit("One stream had ended before another began, so they have no total rate.")
    return sum(start < moment <= end for each in answers for moment in each.arrivals) / (end - start)


def context_rows(
    model: LanguageModel, peer: Generate, servers: Mapping[str, Generate], context: int, rounds: int
) -> Iterator[Row]:
    prompts = model.prompts(context)
    sides = {"genai": peer, **servers}
    answers: dict[str, list[Answer]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, generate in sides.items():
            answers[name].append(generate(prompts[0], NEW_TOKENS))
    rates = {name: statistics.median(each.rate for each in own[1:]) for name, own in answers.items()}
    waits = {name: statistics.median(a.first_token_seconds for a in own[1:]) for name, own in answers.items()}
    for name in servers:
        yield (
            f"{context} tokens, {name}: genai's rate / dinfer's",
            f"{rates['genai']:.1f} / {rates[name]:.1f}",
            rates["genai"] / rates[name],
            round(1 / RATE_TARGETS[name], 3),
        )
        yield (
            "  time to the first token / genai's",
            f"{waits[name]:.3f} / {waits['genai']:.3f} s",
            waits[name] / waits["genai"],
            FIRST_TOKEN_TARGET,
        )

    right = [model.greedy(prompt, NEW_TOKENS) for prompt in prompts]
    for name, own in answers.items():
        yield equality_row(model, name, [(right[0], each) for each in own], None if name == "genai" else 0)

    is_short = context == CONTEXTS[0]  # eight long prompts take as long as several rounds
    for name in servers if is_short else [ONE]:
        turns = [
            (peer(prompts[0], NEW_TOKENS), together(servers[name], prompts))
            for _ in range(rounds if is_short else 1)
        ]
        alone = statistics.median(each.rate for each, _ in turns)
        total = statistics.median(total_rate(several) for _, several in turns)
        yield (
            f"{context} tokens, {name}: genai's rate / {len(prompts)} streams' total",
            f"{alone:.1f} / {total:.1f}",
            alone / total,
            round(1 / TOTAL_TARGET, 3) if name == ONE else None,
        )
        pairs = [pair for _, several in turns for pair in zip(right, several, strict=True)]
        yield equality_row(model, "among the others", pairs, 0)


def equality_row(
    model: LanguageModel, name: str, pairs: Sequence[tuple[list[int], Answer]], target: int | None
) -> Row:
    places = [model.first_difference(tokens, answer.text) for tokens, answer in pairs]
    wrong = [place for place in places if place is not None]
    detail = f"first at token {min(wrong) + 1}" if wrong else f"all {len(pairs)} equal"
    return f"  answers unlike a plain loop's, {name}", detail, len(wrong), target


def traffic_rows(model: LanguageModel) -> Iterator[Row]:
    """With no shared memory, all goes over loopback. The kernel counts it, with the client's and Ray's."""

    def bytes_for(prompt: Prompt, count: int) -> tuple[int, int]:
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        tokens = generate(prompt, count).tokens
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before, tokens

    with streaming.dinfer(model, "--stages", 2, variables={"DINFER_SHARED_MEMORY": ""}) as generate:
        for context in CONTEXTS:
            prompt = model.prompts(context)[0]
            (for_prompt, _), (for_all, tokens) = bytes_for(prompt, 1), bytes_for(prompt, NEW_TOKENS)
            yield (
                f"{context} tokens, {TWO}: kB between processes for a token",
                f"{for_prompt / context / 1000:.1f} in the prompt",
                (for_all - for_prompt) / (tokens - 1) / 1000,
                KILOBYTES_TARGET,
            )


def measure(rounds: int) -> Iterator[Row]:
    model = LanguageModel(exported())
    with (
        streaming.genai(model) as peer,
        streaming.dinfer(model, "--stages", 1) as one,
        streaming.dinfer(model, "--stages", 2) as two,
    ):
        for context in CONTEXTS:
            yield from context_rows(model, peer, {ONE: one, TWO: two}, context, rounds)
    yield from traffic_rows(model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    clean_up_on_sigterm()
    report(measure(**vars(parser.parse_args())))
