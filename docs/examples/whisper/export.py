"""Export Whisper for an NPU, with fixed shapes. Needs torch, transformers and onnxscript.

Writes encoder.onnx, decoder.onnx and tables.json into the current folder.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
FRAMES_A_SECOND = 100
HIDDEN = -1e4  # what the mask adds to the score of an empty place in the cache


class Encoder(torch.nn.Module):
    """Turns a spectrogram into the keys and values that each layer of the decoder attends to.

    They are the same at every step, so the decoder does not have to compute them.
    """

    def __init__(self, whisper):
        super().__init__()
        self.encoder, self.readers = whisper.encoder, whisper.decoder.layers

    def forward(self, mel):
        encoder, gelu = self.encoder, torch.nn.functional.gelu
        x = gelu(encoder.conv2(gelu(encoder.conv1(mel)))).transpose(1, 2)
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers:
            normalized = layer.self_attn_layer_norm(x)
            x = x + attend(layer.self_attn, normalized, *project(layer.self_attn, normalized))
            x = x + feed_forward(layer, x)
        x = encoder.layer_norm(x)
        return [each for layer in self.readers for each in project(layer.encoder_attn, x)]


class Decoder(torch.nn.Module):
    """Takes one token, and returns the scores of the next one, and the new cache.

    The cache slides: its oldest place drops out, and the token's own comes in at the end. That
    takes only a Slice and a Concat, which keep the integers, and no write at a computed index.
    """

    def __init__(self, whisper, cache_size):
        super().__init__()
        self.decoder = whisper.decoder
        is_empty = torch.ones(cache_size, cache_size).triu(1).flip(1)
        self.register_buffer("masks", is_empty * HIDDEN)  # a row for each position

    def forward(self, token, position, audio, cache):
        decoder, new_cache = self.decoder, []
        x = decoder.embed_tokens(token) + look_up(decoder.embed_positions.weight, position)
        mask = look_up(self.masks, position)
        for index, layer in enumerate(decoder.layers):
            own = slice(2 * index, 2 * index + 2)
            normalized = layer.self_attn_layer_norm(x)
            (keys, values), (key, value) = cache[own], project(layer.self_attn, normalized)
            keys = torch.cat([keys[:, :, 1:], key], dim=2)
            values = torch.cat([values[:, 1:], value], dim=1)
            new_cache += [keys, values]
            x = x + attend(layer.self_attn, normalized, keys, values, mask)
            x = x + attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), *audio[own])
            x = x + feed_forward(layer, x)
        return decoder.layer_norm(x) @ decoder.embed_tokens.weight.T, *new_cache


def look_up(table, index):
    return torch.nn.functional.embedding(index, table)


def in_heads(attention, x):
    return x.reshape(-1, attention.num_heads, attention.head_dim).transpose(0, 1)


def project(attention, x):
    """Return the keys as [head, channel, place], and the values as [head, place, channel]."""
    keys, values = (in_heads(attention, each(x)) for each in (attention.k_proj, attention.v_proj))
    return keys.transpose(1, 2), values


def attend(attention, x, keys, values, mask=None):
    scores = in_heads(attention, attention.q_proj(x) * attention.head_dim**-0.5) @ keys
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return attention.out_proj((weights @ values).transpose(0, 1).reshape(x.shape))


def feed_forward(layer, x):
    return layer.fc2(torch.nn.functional.gelu(layer.fc1(layer.final_layer_norm(x))))


def save(module, example, path, inputs, outputs):
    names = {"input_names": inputs, "output_names": outputs}
    torch.onnx.export(module.eval(), example, path, **names, opset_version=18, external_data=False)


def save_tables(processor):
    tokenizer = processor.tokenizer
    tables = {
        "mel_filters": processor.feature_extractor.mel_filters.tolist(),
        "prompt": tokenizer.convert_tokens_to_ids(PROMPT),
        # The tokens of text come first. The one after them ends the transcript.
        "texts": [tokenizer.decode([token]) for token in range(tokenizer.eos_token_id)],
    }
    Path("tables.json").write_text(json.dumps(tables))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny", help="a hub name or a folder")
    parser.add_argument("--seconds", type=int, default=30, help="the window, at most 30")
    parser.add_argument("--tokens", type=int, default=128, help="the size of the cache")
    arguments = parser.parse_args()
    whisper = WhisperForConditionalGeneration.from_pretrained(arguments.model).model
    layers = range(len(whisper.decoder.layers))
    audio_names, cache_names, next_names = (
        [f"{prefix}_{kind}_{layer}" for layer in layers for kind in ("keys", "values")]
        for prefix in ("audio", "cache", "next")
    )

    encoder = Encoder(whisper)
    mel = torch.zeros(1, whisper.config.num_mel_bins, arguments.seconds * FRAMES_A_SECOND)
    save(encoder, (mel,), "encoder.onnx", ["mel"], audio_names)

    past = torch.zeros(1, arguments.tokens, whisper.config.d_model)
    cache = [each for layer in whisper.decoder.layers for each in project(layer.self_attn, past)]
    example = (torch.tensor([[0]]), torch.tensor([[0]]), encoder(mel), cache)
    inputs = ["token", "position", *audio_names, *cache_names]
    decoder = Decoder(whisper, arguments.tokens)
    save(decoder, example, "decoder.onnx", inputs, ["logits", *next_names])
    save_tables(WhisperProcessor.from_pretrained(arguments.model))


if __name__ == "__main__":
    main()
