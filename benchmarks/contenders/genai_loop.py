"""`python -m contenders.genai_loop FOLDER THREADS` continues the prompt on each line with onnxruntime-genai.

A line has the prompt's tokens and the most new ones. The answer has those, and the seconds until each.
"""

import json
import sys
import time

import onnxruntime_genai as genai


def main(folder: str, threads: str) -> None:
    config = genai.Config(folder)
    # Left to itself, it would use half of the cores.
    config.overlay(
        json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": int(threads)}}}})
    )
    model = genai.Model(config)
    for line in sys.stdin:
        prompt, count = json.loads(line)
        start, tokens, arrivals = time.perf_counter(), [], []
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, max_length=len(prompt) + count)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            tokens.append(int(generator.get_next_tokens()[0]))
            arrivals.append(time.perf_counter() - start)
        del generator
        print(json.dumps([tokens, arrivals]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
