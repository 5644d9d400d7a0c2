"""`ImageFlow` against normflows and FrEIA, and the memory that checkpointing saves."""

import pytest
import torch

import fastflow as ff
from benchmarks import glow, jobs, peers
from benchmarks.device import DEVICE
from benchmarks.jobs import JOBS


@pytest.mark.parametrize("job", JOBS)
def test_image_flow(race, plan, job, image_shape):
    pixels = torch.randint(256, image_shape, device=DEVICE).float()

    def work(library, layout=torch.contiguous_format):
        def make(*wrap):
            model = glow.build(library, image_shape[1:], plan.layers).to(DEVICE)
            model.log_prob(pixels)  # initialises ActNorm
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d):
                    module.to(memory_format=layout)
            return JOBS[job](model, pixels.contiguous(memory_format=layout), *wrap)

        return make

    compile = plan.compile == "all" and image_shape == plan.image_shape[0]
    race.ours(work("fastflow")())
    race.every_way("formula", "plain", work("fastflow"), compile=compile)
    for name in glow.installed():
        race.every_way(name, "peer", work(name), compile=compile)
        last = work(name, torch.channels_last)
        race.every_way(f"{name}, channels last", "peer", last, compile=False)
    race.time(f"ImageFlow {job}", image_shape, samples=image_shape[0], targets={"peer": 1})


def test_checkpoint_memory(race, plan, image_shape):
    event, layers = image_shape[1:], 4 * plan.layers
    keep, x = ff.masks.checkerboard(event), torch.randn(image_shape, device=DEVICE)

    def step(checkpoint):
        couplings = [ff.AffineCoupling(~keep if i % 2 else keep) for i in range(layers)]
        flow = ff.Flow(ff.Chain(*couplings, checkpoint=checkpoint), event)
        return jobs.step(peers.randomize(flow).to(DEVICE), x)

    race.ours(step(checkpoint=True))
    race.rival("no checkpoint", "plain", lambda: step(checkpoint=False))
    race.weigh(f"checkpoint memory, {layers} layers", image_shape, targets={"plain": 5})
