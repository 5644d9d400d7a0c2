import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
)

import fastflow as ff
from fastflow.training import loader as loading

ROWS = 203


def table():
    """Sorted rows whose first column is their number, so that no batch looks like the whole."""
    number = torch.arange(ROWS, dtype=torch.float64)
    return torch.stack([number, number + 10 * torch.randn(ROWS)], 1)


class Noisy(Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.rand(2) / 2


class Shuffled(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x[torch.randperm(len(self.x))])


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def named(x):
    rows = {f"row {number}": row for number, row in enumerate(x)}
    return DataLoader(rows, 16, sampler=list(rows))


LOADERS = {
    "subclass": lambda x: Doubling(x / 2, 16, shuffle=True),
    "named rows": named,
    "in order": lambda x: DataLoader(x, 16),
    "arrays": lambda x: DataLoader(x.numpy(), 16, shuffle=True),
    "fresh noise": lambda x: DataLoader(Noisy(x), 16, shuffle=True),
    "stream": lambda x: DataLoader(Shuffled(x), 16),
    "ready batches": lambda x: DataLoader(x.split(16), None, shuffle=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_every_row_is_either_trained_on_or_held_out(kind):
    x, flow = table(), ff.RealNVP(2)
    source = loading.from_loader(flow, LOADERS[kind](x), 0.1, seed=0, progress=False)
    held = set(source.held.x[:, 0].int().tolist())
    batches = [next(source.batches)[0] for _ in range(3 * source.steps)]
    trained = set(torch.cat(batches)[:, 0].int().tolist())
    assert len(held) == 21 and max(held) - min(held) > ROWS / 2
    assert trained == set(range(ROWS)) - held
    assert {len(batch) for batch in batches} == {16}
    torch.testing.assert_close(flow.transform[-1].scale, x.std(0, False).float(), rtol=0.01, atol=0)


def test_the_rows_kept_in_memory_are_few_however_many_pass(monkeypatch):
    monkeypatch.setattr(loading, "most_held", lambda rows: 16)
    source = loading.from_loader(ff.RealNVP(2), DataLoader(table(), 16), 0.5, 0, progress=False)
    assert (len(source.held.x), source.effective_rows) == (15, ROWS - 15)


def test_the_loaders_sampler_is_obeyed():
    loader = DataLoader(table(), 16, sampler=SubsetRandomSampler(range(50)))
    source = loading.from_loader(ff.RealNVP(2), loader, 0, seed=0, progress=False)
    seen = torch.cat([next(source.batches)[0] for _ in range(8)])
    assert set(seen[:, 0].tolist()) == set(range(50)) and source.held is None


def test_a_distributed_sampler_inside_a_batch_sampler_shuffles_anew():
    x = table()
    loader = DataLoader(x, batch_sampler=BatchSampler(DistributedSampler(x, 1, 0), ROWS, False))
    source = loading.from_loader(ff.RealNVP(2), loader, 0, seed=0, progress=False)
    assert not torch.equal(next(source.batches)[0], next(source.batches)[0])


def test_a_conditional_fit_learns():
    x = table()
    flow = ff.RealNVP(1, 1, layers=2, hidden=(16,))
    loader = DataLoader(list(zip(x[:, 1:], x[:, :1], strict=True)), 32, shuffle=True)
    ff.fit(flow, loader, epochs=20, lr=1e-2, progress=False)
    assert flow.log_prob(x[:, 1:], x[:, :1]).mean().item() == pytest.approx(-3.72, abs=0.15)


def test_a_stream_that_runs_dry_is_refused():
    class Once(IterableDataset):
        rows = iter(table())

        def __iter__(self):
            return self.rows

    with pytest.raises(ValueError, match="read again"):
        ff.fit(ff.RealNVP(2), DataLoader(Once(), 16), progress=False)
