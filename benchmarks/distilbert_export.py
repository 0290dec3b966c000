"""Needs torch and transformers: distilbert_export.py FOLDER SENTENCES...

Writes model.onnx, and for each file of sentences a folder with one .npz for each sentence.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INPUTS = ["input_ids", "attention_mask"]
folder, *texts = map(Path, sys.argv[1:])

tokenizer = AutoTokenizer.from_pretrained(NAME)
for text in texts:
    (folder / text.stem).mkdir()
    for index, line in enumerate(text.read_text().splitlines()):
        tokens = tokenizer(line, return_tensors="np")
        np.savez(folder / text.stem / f"{index:03}.npz", **{name: tokens[name] for name in INPUTS})

model = AutoModelForSequenceClassification.from_pretrained(NAME, attn_implementation="eager")
example = tuple(torch.tensor(tokens[name]) for name in INPUTS)
axes = {name: {1: "tokens"} for name in INPUTS}
names = {"input_names": INPUTS, "output_names": ["logits"], "dynamic_axes": axes}
torch.onnx.export(
    model.eval(), example, folder / "model.onnx", **names, opset_version=17, dynamo=False
)
