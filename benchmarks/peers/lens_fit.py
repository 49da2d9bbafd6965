"""TransformerLens's Jacobian-lens fit of one record, at one batch size."""

import resource
import time

import common
import torch
from safetensors.torch import save_file
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

JOB = common.job()
dtype = getattr(torch, JOB["dtype"])
model = TransformerBridge.boot_transformers(JOB["model"], device="cpu", dtype=dtype).eval()
model.to_tokens = lambda _text: torch.tensor([JOB["tokens"]])
common.timed(lambda: model(torch.tensor([JOB["tokens"]]))[0, 0, :1])  # To warm up.
start = time.perf_counter()
lens = JacobianLens.fit(
    model,
    ["the record"],
    corpus="benchmark",
    source_layers=JOB["layers"],
    dim_batch=JOB["batch"],
    skip_first_positions=JOB["skip"],
    show_progress=False,
)
seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
save_file({"J": torch.stack([lens.jacobians[layer] for layer in JOB["layers"]])}, JOB["file"])
common.reply({"seconds": seconds, "peak": peak})
