"""Time spectral-trust in its own environment: one JSON request a line in, its seconds out."""

import contextlib
import json
import sys
import time

import torch
from spectral_trust import GSPConfig, GSPDiagnosticsFramework
from spectral_trust.per_head import per_head_metrics_all_layers


def load_peer(model, dtype):
    config = GSPConfig(
        model_name=model,
        torch_dtype=dtype,
        eigen_solver="dense",
        normalization="none",
        hfer_cutoff_ratio=0.5,
        save_plots=False,
        save_intermediate=False,
        verbose=False,
    )
    peer = GSPDiagnosticsFramework(config)
    peer.instrumenter.load_model(model)
    loaded_dtype = peer.instrumenter.model.dtype
    if loaded_dtype != getattr(torch, dtype):
        raise RuntimeError(f"spectral-trust loaded the model in {loaded_dtype}, not {dtype}")
    return peer


def analyze_layers(peer, text):
    peer.analyze_text(text, save_results=False)


def analyze_heads(peer, text):
    """Run the base model only, since the metrics need no logits."""
    tokens = peer.instrumenter.tokenizer(text, return_tensors="pt").to(
        peer.instrumenter.model.device
    )
    output = peer.instrumenter.model.base_model(**tokens, output_attentions=True)
    per_head_metrics_all_layers(output.attentions)


PASSES = {"per layer": analyze_layers, "per head": analyze_heads}


def serve_requests(model, dtype):
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr), torch.no_grad():
        peer = load_peer(model, dtype)
        for line in sys.stdin:
            kind, texts = json.loads(line)
            start = time.perf_counter()
            for text in texts:
                PASSES[kind](peer, text)
            print(time.perf_counter() - start, file=replies, flush=True)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
