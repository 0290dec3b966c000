"""Quantize real PyTorch modules from their DataLoaders. Run it in a Python with torch, torchvision,
timm, transformers, onnxscript and quantkit.

With that Python, `pytest tests/manual tests/report/test_notebooks.py -k pytorch` also runs the
guide and the notebook.
"""

import logging
import tempfile
import warnings
from pathlib import Path

import timm
import torch
import transformers
from shared import CORPUS, MODELS, row
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

import quantkit

ENTRY, WEIGHTS = MODELS["resnet18"], "resnet18.a1_in1k"
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAINING_STEPS = 8


class Photos(Dataset):
    def __init__(self, split):
        self.files = ENTRY.files(split)
        labels = (CORPUS / ENTRY.spec["labels"]).read_text().split()
        self.labels = list(map(int, labels)) if split == "evaluation" else [0] * len(self.files)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        [image] = ENTRY.load(self.files[index])[0].values()
        return torch.from_numpy(image[0]), self.labels[index]


@torch.no_grad()
def top1(module, loader):
    dtype = next(module.parameters()).dtype
    hits = [module(images.to(dtype)).argmax(1) == labels for images, labels in loader]
    return 100 * torch.cat(hits).float().mean().item()


def trained_with_quantizers(module, loader):
    """A few steps towards the float module's own logits."""
    mapping = quantization.get_default_qat_qconfig_mapping("x86", version=0)
    teacher, example = timm.create_model(WEIGHTS, pretrained=True).eval(), next(iter(loader))[:1]
    student = quantize_fx.prepare_qat_fx(module.train(), mapping, tuple(example))
    student.apply(torch.ao.nn.intrinsic.qat.freeze_bn_stats)
    optimizer = torch.optim.SGD(student.parameters(), 1e-4)
    for _, (images, _) in zip(range(TRAINING_STEPS), loader, strict=False):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(student(images), teacher(images).detach()).backward()
        optimizer.step()
    return student.apply(quantization.disable_observer).eval()


def photo_cases():
    calibration = Photos("calibration")
    sampler = SubsetRandomSampler(range(len(calibration)))
    loader = DataLoader(calibration, batch_size=16, sampler=sampler)
    evaluation = DataLoader(Photos("evaluation"), batch_size=48)
    module = timm.create_model(WEIGHTS, pretrained=True).eval()
    in_torch = top1(module, evaluation)
    yield "a module in training mode", module.train(), loader, evaluation, in_torch
    assert module.training
    example = (torch.zeros(2, 3, 224, 224),)
    program = torch.onnx.export(module.eval(), example, dynamic_shapes=[{0: "n"}], verbose=False)
    yield "an ONNXProgram, and Datasets", program, calibration, evaluation.dataset, in_torch
    trained = trained_with_quantizers(module, loader)
    yield "after training with quantizers", trained, loader, evaluation, top1(trained, evaluation)


def text_cases():
    """The labels are the float model's own answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
    module = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL).eval()
    subjects = ["the film", "this book", "her talk", "the meal", "our trip", "his song"]
    verdicts = ["dull", "a joy", "too long", "moving", "a mess", "great", "weak", "clever"]
    texts = [f"{a} was {b}{c}" for a in subjects for b in verdicts for c in (".", ", I think.")]
    tokens = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        tokens["labels"] = module(**tokens).logits.argmax(1)
    rows = [{key: values[i] for key, values in tokens.items()} for i in range(len(texts))]
    loaders = (DataLoader(part, batch_size=10) for part in (rows[:48], rows[48:]))
    yield "DistilBERT in bfloat16, and dicts", module.bfloat16(), *loaders, 100


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    row("given", "top-1 in torch", "exported", "quantized", "scales kept, changed")
    for cases in (photo_cases, text_cases):
        for name, model, dataset, evaluation, in_torch in cases():
            with tempfile.TemporaryDirectory() as folder:
                options = {"eval_dataset": evaluation, "target": "tflite", "out": Path(folder)}
                report = quantkit.calibrate(model, dataset, **options).report
            assert report.task.against == "labels"
            metric, scales = report.task.metrics[0], report.trained_scales
            figures = (in_torch, metric.float_value, metric.quantized_value)
            kept = f"{scales.kept}, {len(scales.changed)}" if scales else "-"
            row(name, *(f"{each:.1f}" for each in figures), kept)


if __name__ == "__main__":
    main()
