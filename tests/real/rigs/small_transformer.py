"""Trains a small Llama-like model on gloo, split as the plan's Megatron flags say.

Usage: small_transformer.py FLAGS --steps STEPS --folder FOLDER

TP is Megatron's, with sequence parallelism and a split vocabulary. DP shards the weights and
gradients, and gathers the weights once a step, as FSDP does in a pipeline. Gathers and scatters
are rings of sends, which move what NCCL's rings would whatever gloo's own algorithms are.

After one step to warm up, each rank writes FOLDER/ready-RANK and waits for FOLDER/start. After
STEPS more it writes FOLDER/done-RANK and waits for FOLDER/stop. The network is quiet meanwhile.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

LEARNING_RATE = 0.1
FLAGS = {
    "--num-layers": "layers",
    "--hidden-size": "hidden_size",
    "--num-attention-heads": "heads",
    "--ffn-hidden-size": "ffn_size",
    "--vocab-size": "vocab_size",
    "--seq-length": "sequence_length",
    "--global-batch-size": "global_batch",
    "--micro-batch-size": "micro_batch",
    "--tensor-model-parallel-size": "tp",
    "--pipeline-model-parallel-size": "pp",
    "--steps": "steps",
}


def read_flags():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag, name in FLAGS.items():
        parser.add_argument(flag, dest=name, type=int, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    return parser.parse_known_args()[0]


class Ring:
    """This rank's group on one axis. Every rank must build the axes in the same order."""

    def __init__(self, axis, size, stride):
        self.size, self.at = size, int(os.environ[f"{axis}_RANK"])
        first = dist.get_rank() - self.at * stride
        self.next = first + (self.at + 1) % self.size * stride
        self.previous = first + (self.at - 1) % self.size * stride
        starts = [rank for rank in range(dist.get_world_size()) if rank // stride % self.size == 0]
        groups = [[start + at * stride for at in range(self.size)] for start in starts]
        self.group, _ = dist.new_subgroups_by_enumeration(groups)

    def _pass_on(self, piece):
        piece = piece.contiguous()
        arrived = torch.empty_like(piece)
        receiving = dist.irecv(arrived, self.previous, self.group)
        dist.send(piece, self.next, self.group)
        receiving.wait()
        return arrived

    def all_gather(self, piece):
        pieces = {self.at: piece}
        for step in range(1, self.size):
            piece = pieces[(self.at - step) % self.size] = self._pass_on(piece)
        return torch.cat([pieces[at] for at in range(self.size)])

    def reduce_scatter(self, whole):
        pieces = whole.chunk(self.size)
        total = pieces[self.at - 1]
        for step in range(2, self.size + 1):
            total = self._pass_on(total) + pieces[(self.at - step) % self.size]
        return total.clone()

    def all_reduce(self, tensor, op=dist.ReduceOp.SUM):
        dist.all_reduce(tensor, op, self.group)
        return tensor


class ColumnLinear(torch.autograd.Function):
    """Keeps only this rank's piece of the sequence, and gathers it again for the gradient."""

    @staticmethod
    def forward(ctx, piece, weight, ring):
        ctx.save_for_backward(piece, weight)
        ctx.ring = ring
        return ring.all_gather(piece) @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        piece, weight = ctx.saved_tensors
        of_weight = gradient.flatten(0, 1).T @ ctx.ring.all_gather(piece).flatten(0, 1)
        return ctx.ring.reduce_scatter(gradient @ weight), of_weight, None


class ScatteredSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, partial, ring):
        ctx.ring = ring
        return ring.reduce_scatter(partial)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.ring.all_gather(gradient), None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, partial, ring):
        return ring.all_reduce(partial.clone())

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Block:
    """Weights that are sharded as one. Their values do not depend on the layout."""

    def __init__(self, seed, matrices, norms, stage):
        """Each matrix is its shape and the dimension that TP splits."""
        random, tp, self.dp = torch.Generator().manual_seed(seed), stage.tp, stage.dp
        own = [
            (torch.randn(shape, generator=random) * 0.02).chunk(tp.size, dim)[tp.at]
            for shape, dim in matrices
        ]
        self.norm_values = norms * stage.flags.hidden_size
        own += [torch.ones(stage.flags.hidden_size)] * norms
        self.tp, self.shapes, self.whole = tp, [each.shape for each in own], None
        self.shard = torch.cat([each.flatten() for each in own]).chunk(self.dp.size)[self.dp.at]

    def weights(self):
        if self.whole is None:
            self.whole = self.dp.all_gather(self.shard).requires_grad_()
        flat = self.whole.split([shape.numel() for shape in self.shapes])
        return [each.view(shape) for each, shape in zip(flat, self.shapes, strict=True)]

    def update(self):
        gradient, self.whole = self.whole.grad, None
        if self.norm_values:  # each TP rank normalised its own piece of the sequence
            self.tp.all_reduce(gradient[-self.norm_values :])
        self.shard = self.shard - LEARNING_RATE * self.dp.reduce_scatter(gradient)


def normed(stream, weight):
    return functional.rms_norm(stream, weight.shape, weight, 1e-5)


class Stage:
    """Activations are sequence × batch × hidden, and a rank holds a piece of the sequence."""

    def __init__(self, flags):
        self.flags, self.tp = flags, Ring("TP", flags.tp, 1)
        self.dp = Ring("DP", dist.get_world_size() // (flags.tp * flags.pp), flags.tp)
        self.pp = Ring("PP", flags.pp, flags.tp * self.dp.size)
        self.first, self.last = self.pp.at == 0, self.pp.at == self.pp.size - 1
        hidden, ffn, vocab = flags.hidden_size, flags.ffn_size, flags.vocab_size
        layer = [((3 * hidden, hidden), 0), ((hidden, hidden), 1)]
        layer += [((2 * ffn, hidden), 0), ((hidden, ffn), 1)]
        count = flags.layers // flags.pp
        numbers = range(self.pp.at * count, (self.pp.at + 1) * count)
        self.layers = [Block(2 + number, layer, 2, self) for number in numbers]
        self.embedding = Block(0, [((vocab, hidden), 0)], 0, self) if self.first else None
        self.head = Block(1, [((vocab, hidden), 0)], 1, self) if self.last else None

    def _own_words(self, tokens):
        words = self.flags.vocab_size // self.tp.size
        return tokens % words, tokens // words == self.tp.at

    def _embed(self, tokens):
        rows, own = self._own_words(tokens)
        (table,) = self.embedding.weights()
        return ScatteredSum.apply(functional.embedding(rows, table) * own[..., None], self.tp)

    def _layer(self, stream, block):
        qkv, out, up, down, attention_norm, mlp_norm = block.weights()
        head_size = self.flags.hidden_size // self.flags.heads
        mixed = ColumnLinear.apply(normed(stream, attention_norm), qkv, self.tp)
        q, k, v = mixed.unflatten(-1, (-1, 3, head_size)).permute(3, 1, 2, 0, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        partial = attended.permute(2, 0, 1, 3).flatten(2) @ out.T
        stream = stream + ScatteredSum.apply(partial, self.tp)
        inside = ColumnLinear.apply(normed(stream, mlp_norm), up, self.tp)
        partial = (functional.silu(inside[..., 0::2]) * inside[..., 1::2]) @ down.T
        return stream + ScatteredSum.apply(partial, self.tp)

    def _loss(self, stream, targets):
        table, norm = self.head.weights()
        logits = ColumnLinear.apply(normed(stream, norm), table, self.tp)
        logits = logits - self.tp.all_reduce(logits.detach().amax(-1, True), dist.ReduceOp.MAX)
        rows, own = self._own_words(targets)
        right = logits.gather(-1, rows[..., None])[..., 0] * own
        total, right = Sum.apply(torch.stack([logits.exp().sum(-1), right]), self.tp)
        return (total.log() - right).mean(0).sum() / self.flags.global_batch

    def _received(self, tokens, rank):
        shape = len(tokens) // self.tp.size, tokens.shape[1], self.flags.hidden_size
        arrived = torch.empty(shape)
        dist.recv(arrived, rank, self.pp.group)
        return arrived

    def step(self, text):
        """All micro-batches forward, then all backward. Returns this rank's share of the loss."""
        passes, sending = [], []
        for batch in text.chunk(self.dp.size, 1)[self.dp.at].split(self.flags.micro_batch, 1):
            tokens, targets = batch[:-1], batch[1:]
            if self.first:
                stream = taken = self._embed(tokens)
            else:
                stream = taken = self._received(tokens, self.pp.previous).requires_grad_()
            for block in self.layers:
                stream = self._layer(stream, block)
            if not self.last:
                sending.append(dist.isend(stream.detach(), self.pp.next, self.pp.group))
            passes.append((tokens, taken, self._loss(stream, targets) if self.last else stream))
        for tokens, taken, result in passes:
            result.backward(None if self.last else self._received(tokens, self.pp.next))
            if not self.first:
                sending.append(dist.isend(taken.grad, self.pp.previous, self.pp.group))
        for each in sending:
            each.wait()
        for block in filter(None, [self.embedding, *self.layers, self.head]):
            block.update()
        return sum(result.item() for *_, result in passes) if self.last and not self.tp.at else 0.0


def pause(folder, reached, report, awaited):
    draft = folder / f"draft-{dist.get_rank()}"
    draft.write_text(json.dumps(report))
    draft.rename(folder / f"{reached}-{dist.get_rank()}")
    while not (folder / awaited).exists():
        time.sleep(0.02)


def main(flags):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    stage = Stage(flags)
    size = flags.sequence_length + 1, flags.global_batch
    text = torch.randint(flags.vocab_size, size, generator=torch.Generator().manual_seed(0))
    losses = [stage.step(text)]
    pause(flags.folder, "ready", {}, "start")
    began_s = time.monotonic()
    losses += [stage.step(text) for _ in range(flags.steps)]
    report = {"host": os.uname().nodename, "losses": losses, "took_s": time.monotonic() - began_s}
    pause(flags.folder, "done", report, "stop")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(read_flags())
