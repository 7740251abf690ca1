"""Pre-trains a small GPT on two compressed corpora, and resumes on another number of ranks.

    torchrun --nproc-per-node 2 examples/pretrain_gpt.py run --die-at-step 10
    torchrun --nproc-per-node 3 examples/pretrain_gpt.py run

Each rank reads and tokenises only its own documents. If the folder has no web.jsonl.zst,
code.jsonl.gz and tokenizer.json, small ones are made up. It needs the text and tables extras.
"""

import argparse
import json
import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers
import torch
import torch.distributed as dist
from torch import nn

import mploader as ml
from mploader import text

LENGTH, BATCH, WIDTH, HEADS, EOS = 64, 4, 64, 4, "<eos>"
CORPORA = {"web.jsonl.zst": 0.7, "code.jsonl.gz": 0.3}


def make_up_corpora(folder: Path) -> None:
    rng = np.random.default_rng(0)
    sums = [
        [(a, b, a + b) for a, b in rng.integers(9, size=(n, 2))] for n in rng.zipf(2, 2000) % 30
    ]
    web = [" ".join(f"{a} and {b} make {c}." for a, b, c in each) for each in sums[:1400]]
    code = ["\n".join(f"assert {a} + {b} == {c}" for a, b, c in each) for each in sums[1400:]]
    for name, texts in zip(CORPORA, (web, code), strict=True):
        with pa.output_stream(folder / name) as out:  # compressed as its name says
            out.write("".join(json.dumps({"text": each}) + "\n" for each in texts).encode())
    letters = {letter: n for n, letter in enumerate(sorted(set("".join(web + code))))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(folder / "tokenizer.json"))


def make_batches(folder: Path, tokenizer: text.Tokenizer) -> ml.Dataset:
    corpora = [ml.JsonlDataset(folder / name, columns_list="text") for name in CORPORA]
    # The mix never ends, so no rank can run out first, and each may pack its own share.
    ours = ml.mix(corpora, list(CORPORA.values()), stop="never").shard()
    return ours.map(tokenizer, "text", "tokens").pack(LENGTH).batch(BATCH)


class GPT(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor
    ) -> torch.Tensor:
        """The loss. A token sees, and is predicted from, only its own document."""
        is_hidden = ~(segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            hidden = layer(hidden, is_hidden.repeat_interleave(HEADS, 0))
        goes_on = positions[:, 1:] > 0
        logits = self.head(hidden[:, :-1][goes_on])
        return nn.functional.cross_entropy(logits, tokens[:, 1:][goes_on].long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the corpora and the checkpoint are kept")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--die-at-step", type=int, help="kill every rank there, as a crash would")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    is_first, path = dist.get_rank() == 0, args.folder / "checkpoint.pt"
    if is_first and not (args.folder / "tokenizer.json").exists():
        args.folder.mkdir(exist_ok=True)
        make_up_corpora(args.folder)
    dist.barrier()
    tokenizer = text.Tokenizer(args.folder / "tokenizer.json", eos_token=EOS)
    batches = make_batches(args.folder, tokenizer).create_tuple_iterator(output_numpy=False)
    model = nn.parallel.DistributedDataParallel(GPT(len(tokenizer)))
    optimizer, step = torch.optim.AdamW(model.parameters(), lr=3e-3), 0

    if path.exists():
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["data"])  # every rank's state, however many there were
        step = saved["step"]

    while step < args.steps:
        if step == args.die_at_step:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        loss = model(*next(batches))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        if step % 5 == 0:
            states = [None] * dist.get_world_size()
            dist.all_gather_object(states, batches.state_dict())
            if is_first:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(saved | {"data": states, "step": step}, path.with_suffix(".part"))
                path.with_suffix(".part").replace(path)
                print(f"step {step} on {len(states)} ranks: loss {loss.item():.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
