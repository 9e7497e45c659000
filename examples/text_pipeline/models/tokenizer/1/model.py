"""Turns sentences into MiniLM's tokens."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

OUTPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(pb_utils.get_model_dir(), "tokenizer.json"))).compile()

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        encodings = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts.flat])
        # The tokenizer pads to 128, and MiniLM's time grows with the length.
        longest = max(sum(each.attention_mask) for each in encodings)
        tensors = [
            pb_utils.Tensor(name, np.array([getattr(each, field)[:longest] for each in encodings], np.int64))
            for name, field in OUTPUTS.items()
        ]
        return pb_utils.InferenceResponse(tensors)
