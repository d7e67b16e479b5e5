"""Fine-tune the change model, and rewrite the shipped adapter. It takes over two hours on one core.

    pip install -r tests/language/change/training-tools.txt    # in an environment of its own
    python tests/language/change/fit_change_model.py

The publisher's weights stay as they are. What is learned is a low-rank addition to each linear layer, and a new head.
"""

import random
from pathlib import Path

import numpy as np
import torch
from change_data import OUTDATING, lives, pairs, pairs_of_lives, stories
from transformers import AutoModel, AutoTokenizer

REPOSITORY, REVISION = "cross-encoder/nli-deberta-v3-xsmall", "a150876415327c80daeff35ca6f68f5ed8cf5c24"
ADAPTER = Path(__file__).parents[3] / "secure_memory" / "language" / "models" / "change.npz"
# The head's rows. The model reads the last three, and learns more from being told why the others change nothing.
LABELS = ("unrelated", "aside", "other", "adds", "maybe", "briefly", "past", "same", *OUTDATING)
SEED, BATCH, RANK, FROZEN_LAYERS, MOST_TOKENS, REMINDERS = 14, 24, 32, 3, 128, 7500


class LowRank(torch.nn.Module):
    def __init__(self, published):
        super().__init__()
        self.published = published
        self.down = torch.nn.Parameter(torch.randn(RANK, published.in_features) / published.in_features**0.5)
        self.up = torch.nn.Parameter(torch.zeros(published.out_features, RANK))

    def forward(self, values):
        return self.published(values) + values @ self.down.T @ self.up.T


class Judge(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(REPOSITORY, revision=REVISION)
        self.deberta = AutoModel.from_pretrained(REPOSITORY, revision=REVISION).eval().requires_grad_(False)
        encoder = self.deberta.encoder
        # No two tokens lie further apart, and the other distances would take a third of the time.
        middle = len(encoder.rel_embeddings.weight) // 2
        encoder.rel_embeddings.weight.data = encoder.rel_embeddings.weight[middle - MOST_TOKENS : middle + MOST_TOKENS]
        for number, layer in enumerate(encoder.layer):
            layer.attention.self.pos_ebd_size = MOST_TOKENS
            for name, part in list(layer.named_modules()):
                if isinstance(part, torch.nn.Linear) and number >= FROZEN_LAYERS:
                    layer.set_submodule(name, LowRank(part))
        self.head = torch.nn.Linear(2 * self.deberta.config.hidden_size, len(LABELS))

    def forward(self, batch):
        earlier, later, _ = map(list, zip(*batch, strict=True))
        tokens = self.tokenizer(
            earlier, later, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
        )
        states, mask = self.deberta(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return self.head(torch.cat([states[:, 0], (states * mask).sum(1) / mask.sum(1)], 1)).log_softmax(1)


def stages(judge):
    """A rate and some rounds for each: what a change is, how seldom there is one, and that small talk has none."""
    known, lived = ([one for one in some if not one.is_held_out] for some in (stories(), lives()))
    talk, turns = [life for life in lived if life.style == "talk"], [life for life in lived if life.has_turns]
    others = [life for life in lived if life not in talk + turns]
    yield 1e-3, [list(pairs(known, 0))]
    yield 8e-4, [[*pairs(known, number), *pairs_of_lives(others, number)] for number in (1, 2)]
    reminders = random.Random(SEED).sample([*pairs(known, 3), *pairs_of_lives(others, 3)], REMINDERS)
    yield 3e-4, [reminders + pairs_of_lives(talk, 3, share=2)]
    for number, rate in ((4, 5e-4), (5, 3e-4)):
        reminders = random.Random(number).sample([*pairs(known, number), *pairs_of_lives(others, number)], REMINDERS)
        yield rate, [reminders + hardest(judge, pairs_of_lives(turns, number, share=3))]


@torch.no_grad()
def hardest(judge, every):
    """The changes, and the third of the other pairs that it most takes for changes."""
    changes = [pair for pair in every if pair[2] in OUTDATING]
    others = sorted((pair for pair in every if pair[2] not in OUTDATING), key=lambda pair: len("".join(pair)))
    chances = torch.cat([judge(others[start : start + BATCH]) for start in range(0, len(others), BATCH)])
    worst = chances[:, -len(OUTDATING) :].logsumexp(1).topk(len(others) // 3).indices
    return changes + [others[place] for place in worst]


def batches(judge, rounds):
    """Pairs of like length go together, since padding costs as much as text."""
    chance = random.Random(SEED)
    for every in rounds:
        # People type with and without a full stop, and a statement is often cut out of its sentence.
        found = [
            (*(text.rstrip(".") if chance.random() < 0.3 else text for text in texts), label) for *texts, label in every
        ]
        found.sort(key=lambda pair: (len(judge.tokenizer(*pair[:2])["input_ids"]), chance.random()))
        starts = range(0, len(found), BATCH)
        yield from (found[start : start + BATCH] for start in chance.sample(starts, len(starts)))


def fit(judge, rate, rounds):
    steps, learned = list(batches(judge, rounds)), [part for part in judge.parameters() if part.requires_grad]
    optimiser, first = torch.optim.AdamW(learned, rate, weight_decay=0.05), LABELS.index(OUTDATING[0])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 30, 1 - step / len(steps)))
    for step, batch in enumerate(steps):
        chances, wanted = judge(batch), torch.tensor([LABELS.index(label) for *_, label in batch])
        right_side = torch.where(wanted >= first, chances[:, first:].logsumexp(1), chances[:, :first].logsumexp(1))
        loss = torch.nn.functional.cross_entropy(chances, wanted, label_smoothing=0.02) / 2 - right_side.mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learned, 1)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if step % 200 == 199 or step == len(steps) - 1:
            print(f"Step {step + 1} of {len(steps)}", flush=True)
            learnt = {name: part.detach().numpy() for name, part in judge.named_parameters() if part.requires_grad}
            np.savez(ADAPTER, **{name: values.astype(np.float16) for name, values in learnt.items()})


if __name__ == "__main__":
    torch.manual_seed(SEED)
    model = Judge()
    for stage in stages(model):
        fit(model, *stage)
