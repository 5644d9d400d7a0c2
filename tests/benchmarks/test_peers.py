import pytest
import torch

from benchmarks import glow, peers

CASES = [(library, kind) for kind, libraries in peers.PEERS.items() for library in libraries]


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("features", "layers"), [(2, 8), (5, 8), (16, 8), (16, 1)])
@pytest.mark.parametrize(("library", "kind"), CASES)
def test_parameter_counts_are_equal(library, kind, features, layers):
    pytest.importorskip(library)
    ours, theirs = (peers.build(name, kind, features, 12, layers) for name in ("fastflow", library))
    assert count(theirs) == count(ours)


@pytest.mark.parametrize(("library", "kind"), CASES)
def test_a_peer_does_the_whole_job(library, kind):
    pytest.importorskip(library)
    model = peers.build(library, kind, 3, 8).double()
    x = model.sample(4)
    u, _ = model.to_base(x)
    torch.testing.assert_close(model.to_data(u), x)
    jacobian = torch.autograd.functional.jacobian(lambda x: model.to_base(x)[0].sum(0), x)
    base = torch.distributions.Normal(0.0, 1.0).log_prob(u).sum(1)
    torch.testing.assert_close(model.log_prob(x), base + jacobian.transpose(0, 1).slogdet()[1])


@pytest.mark.parametrize("library", ["normflows", "FrEIA"])
def test_image_flows_have_equal_conditioners_and_invert(library):
    pytest.importorskip(library)
    ours, theirs = (glow.build(name, (3, 8, 8), 2) for name in ("fastflow", library))

    def kernels(model):
        return sorted(p.shape for p in model.parameters() if p.shape[2:] == (3, 3))

    assert kernels(theirs) == kernels(ours) != []
    assert count(theirs) == pytest.approx(count(ours), rel=0.01)
    pixels = torch.randint(256, (4, 3, 8, 8)).float()
    restored = theirs.to_data(theirs.to_base(pixels)[0])
    assert (restored - pixels - 0.5).abs().max() < 0.51
